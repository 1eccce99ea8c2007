"""Cached images into batches."""
