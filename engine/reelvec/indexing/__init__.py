"""Brings a store up to date: with files and folders in `run`, and with items by id in `items`."""
