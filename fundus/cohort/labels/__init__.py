"""The label vocabulary, class roles, and the label map."""
