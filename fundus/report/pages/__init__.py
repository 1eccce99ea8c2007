"""The reports of a run, a comparison and an audit."""
