"""The node's side of the page in api/web: its files, and the internal routes that it calls."""
