"""What a node does for its page."""
