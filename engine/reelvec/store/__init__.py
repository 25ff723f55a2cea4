"""What has been embedded: one SQLite file. docs/store.md describes the format."""
