"""Reproduce the tables and figures of published studies from sweeps of training runs."""
