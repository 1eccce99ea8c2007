"""Patient-level splits and folds."""
