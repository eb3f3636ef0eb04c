"""The HTTP APIs that Sayso speaks. Each translates to one internal request."""
