"""What an operator sets and watches: settings, files that are reloaded, metrics and traces."""
