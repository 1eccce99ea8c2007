"""The methods paragraph, and the contents of tables."""
