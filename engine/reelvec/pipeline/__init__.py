"""Files to frame vectors: the frame cache, and the decoders and batches behind it."""
