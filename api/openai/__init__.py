"""OpenAI's chat completions, plain completions, embeddings and model list."""
