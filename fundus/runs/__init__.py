"""The run directory: writing, reading, locking and migration."""
