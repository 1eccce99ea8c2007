"""Measurements of the suite. They are run from the checkout and are not installed."""
