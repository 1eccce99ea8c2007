"""Training methods that need more than a loss."""
