"""From a model's name to its bytes. Knows files and byte ranges, not tensors."""
