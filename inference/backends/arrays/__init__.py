"""The `Backend` protocol over an array library. It imports none: `pytorch/` and `apple/` each supply one."""
