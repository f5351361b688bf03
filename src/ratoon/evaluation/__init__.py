"""Scores with their intervals, paired comparisons, and the report."""

from ratoon.evaluation.results import Comparison, Evaluation, Trial, compare
from ratoon.evaluation.statistics import Estimate
from ratoon.evaluation.suite import Suite

__all__ = ["Comparison", "Estimate", "Evaluation", "Suite", "Trial", "compare"]
