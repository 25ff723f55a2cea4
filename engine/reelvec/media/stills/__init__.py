"""Photos, scans and animations, as a viewer shows them. `picture` is the way in."""
