"""Writes the files that derive from the source: `make generate`."""
