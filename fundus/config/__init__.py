"""Each command's typed settings."""
