"""Calibration and decision thresholds, chosen on validation data."""
