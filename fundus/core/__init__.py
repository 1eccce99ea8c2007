"""Utilities that every package uses."""
