"""The only place that computes with torch or Numba. Importing `base` loads neither."""
