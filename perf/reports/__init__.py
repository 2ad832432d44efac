"""Results, and their tables, plots and HTML report."""
