"""Engines that ask a server which someone else runs."""
