"""LoRA adapters: reading them, and applying them beside the weights, which stay as they are."""
