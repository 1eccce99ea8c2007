"""Image files into 8-bit RGB."""
