"""What a property's value means, and when two spellings mean the same."""

from reelvec.extract.values.meaning import meaning, same_figures, same_value

__all__ = ["meaning", "same_figures", "same_value"]
