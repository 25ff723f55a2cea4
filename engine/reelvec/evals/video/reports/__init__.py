"""A run's report as text, tables and a page."""
