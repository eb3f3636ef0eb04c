"""What `sayso serve` does to start a cluster, watch it and stop it."""
