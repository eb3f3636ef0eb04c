"""The Ray Serve cluster and the command line. The supported import path is `sayso_cluster.app:build`."""
