"""Printed text: where it is, which property it belongs to, and whether it bears a claim out."""
