"""Benchmarks of attribute extraction, on invented products."""
