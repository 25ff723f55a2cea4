"""Products, schemas and known values, from the files that a catalogue team has."""
