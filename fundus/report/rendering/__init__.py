"""HTML documents, tables and figures."""
