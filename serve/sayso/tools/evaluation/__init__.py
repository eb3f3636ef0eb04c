"""Users' own rows: suites, runs, scores, fitting and batches."""
