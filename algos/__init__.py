"""Learning: one file per algorithm, and their plumbing."""
