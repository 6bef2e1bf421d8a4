"""All that the algorithm files need besides learning. Nothing here owns the training loop. docs/api.md has a map."""
