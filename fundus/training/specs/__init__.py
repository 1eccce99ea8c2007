"""What to train and how, as settings that are validated without torch."""
