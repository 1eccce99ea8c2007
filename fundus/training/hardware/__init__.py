"""Devices, precision, and faster equivalents of a training step."""
