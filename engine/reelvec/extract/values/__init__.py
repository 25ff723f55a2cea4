"""What a property's value means, and when two spellings mean the same."""

from reelvec.extract.values.figures import same_figures
from reelvec.extract.values.meaning import distinct_values, meaning, same_value

__all__ = ["distinct_values", "meaning", "same_figures", "same_value"]
