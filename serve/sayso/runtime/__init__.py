"""One loaded model: its files, its prompts, its engine and its fits."""
