"""Commits: copies of the training state in memory that outlive a rank, and restoring from them."""
