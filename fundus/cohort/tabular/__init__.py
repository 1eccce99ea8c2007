"""Label tables into text cells, and cells into eyes, dates, findings and patient ids."""
