"""The run's Lightning logger."""
