"""The commands: the only code that composes configs."""
