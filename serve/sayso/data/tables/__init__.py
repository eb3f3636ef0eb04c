"""Reads a table as people and their tools save it."""
