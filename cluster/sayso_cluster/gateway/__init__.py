"""The processes that answer HTTP and send each request to a replica."""
