"""The measurements of `reelvec bench suite`."""
