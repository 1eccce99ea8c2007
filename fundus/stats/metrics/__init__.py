"""Metrics of predictions, overall and by subgroup."""
