"""Names to towers and tokenizers. Only `loading` and the modules that it imports need torch."""
