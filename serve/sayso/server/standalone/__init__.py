"""The API over one replica in this process, without Ray."""
