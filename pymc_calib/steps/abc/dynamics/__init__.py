"""Ways to turn gradients into moves, one to a file."""
