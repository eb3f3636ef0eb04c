"""One loaded model, from a request to its probabilities."""
