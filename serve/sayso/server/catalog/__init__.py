"""The models behind one URL, and the routes that share requests out among them."""
