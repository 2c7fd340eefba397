"""The only place that computes with torch, Triton, MLX or Numba. Importing `base` or `choice` loads none of them."""
