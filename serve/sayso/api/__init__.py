"""The HTTP API, as an ASGI app over anything that decides."""
