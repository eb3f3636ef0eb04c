"""Asks a running server, and holds what a `Client` and a `Decider` share."""
