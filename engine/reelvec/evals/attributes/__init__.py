"""Score extracted attributes three ways: strictly, as the paper says, and as its code does."""

from reelvec.evals.attributes.evaluation import Scoring, evaluate

__all__ = ["Scoring", "evaluate"]
