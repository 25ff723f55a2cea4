"""The HTTP server: embeddings, search, classification and a search page."""
