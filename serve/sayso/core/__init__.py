"""The data that the other layers pass to each other, and how it is checked."""
