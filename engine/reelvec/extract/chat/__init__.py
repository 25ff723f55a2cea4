"""Multimodal chat models, in this process or on a server, behind one protocol."""
