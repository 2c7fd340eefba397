"""Who is there and how to reach them."""
