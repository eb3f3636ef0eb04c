"""Decides when each of a replica's requests may use the engine."""
