"""Fits a model's answers to labels, and scores them."""
