"""The values of the `status` column."""

OK, UNREADABLE, POOR_QUALITY, OUT_OF_SCOPE = "ok", "unreadable", "poor_quality", "out_of_scope"
WITHHELD_STATUSES = (POOR_QUALITY, OUT_OF_SCOPE)  # scored, but never classified as normal
