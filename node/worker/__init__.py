"""Worker processes: one for each loaded stage, so that a crash spares the node and unloading frees everything."""
