"""Bring a store up to date with some files and folders."""
