"""The HTTP API, as an ASGI app over a `Backend`."""
