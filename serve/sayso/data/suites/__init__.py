"""Labelled rows, split into a fit part and a test part."""
