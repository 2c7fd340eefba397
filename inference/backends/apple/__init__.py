"""MLX as a `Library`: on Metal, or slowly on the CPU where there is no Metal."""
