"""Model bundles and inference."""
