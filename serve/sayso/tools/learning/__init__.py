"""`sayso learn`: reads the features of a suite's rows, and fits a head to each question."""
