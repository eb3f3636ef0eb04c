"""Reads a request's body and its images, within limits."""
