"""Models that write a sentence about a video's frames."""
