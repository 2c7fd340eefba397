"""Models as this node sees them: what its owner named, what is on its disk, and what it may fetch."""
