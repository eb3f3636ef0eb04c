"""The decision log: a folder of what a server decided, and of the feedback that it got."""
