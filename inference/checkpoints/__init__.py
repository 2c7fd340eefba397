"""One reader for each on-disk format. Only these know how a model is stored."""
