"""GGUF: one file, or a few splits, with a model's config, tokenizer and weights."""
