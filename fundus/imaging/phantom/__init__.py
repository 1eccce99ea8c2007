"""Synthetic fundus images (phantoms) with known findings."""
