"""Turns logprobs into probabilities, and reads the files that hold fits."""
