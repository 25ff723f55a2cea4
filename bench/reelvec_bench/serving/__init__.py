"""Benchmarks of large stores and of the server."""
