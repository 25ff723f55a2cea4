"""`reelvec bench`: how fast one model runs on this machine, and how exactly."""
