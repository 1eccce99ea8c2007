"""The review and grading pages."""
