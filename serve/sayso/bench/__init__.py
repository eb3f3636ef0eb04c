"""A load generator for any System One server."""
