"""The Ray actors that each hold one replica."""
