"""Files to frames: finding them, planning and running their decodes, and preprocessing."""
