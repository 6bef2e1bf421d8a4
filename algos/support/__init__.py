"""Storage and process plumbing for the algorithm files. Nothing here owns the training loop."""
