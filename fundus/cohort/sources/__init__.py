"""One module for each `datamodule` choice, and what they share."""
