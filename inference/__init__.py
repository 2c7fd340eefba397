"""From a model's bytes to its tokens."""
