"""Duplicate images, one eye under two ids, overlap between cohorts, and shortcuts."""
