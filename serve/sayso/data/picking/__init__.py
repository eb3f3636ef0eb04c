"""Chooses which rows to label next."""
