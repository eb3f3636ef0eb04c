"""The ways of writing and tokenizing prompts, which the families share."""
