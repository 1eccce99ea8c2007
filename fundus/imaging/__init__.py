"""Image decoding, preprocessing and caching."""
