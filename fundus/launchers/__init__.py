"""Worker processes, device assignment and Slurm."""
