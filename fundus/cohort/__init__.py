"""Read tables and image directories into a cohort of images, targets and splits."""
