"""Clients of a server: load tests, evaluation and batches."""
