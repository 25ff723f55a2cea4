"""Towers to vectors: one file per backend, and the choice between them."""
