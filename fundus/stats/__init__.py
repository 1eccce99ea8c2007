"""Metrics, confidence intervals, calibration and threshold selection."""
