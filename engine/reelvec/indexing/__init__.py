"""Brings a store up to date with some files and folders. Start reading at `run`."""
