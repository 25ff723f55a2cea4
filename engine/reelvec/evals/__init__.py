"""Measures of accuracy: the video suite, attribute scores, and the statistics that both use."""
