"""Annotation files and videos, as they were downloaded, to the items of each row."""
