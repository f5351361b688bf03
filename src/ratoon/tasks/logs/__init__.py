"""The task ``logs``: what agents did, and how it turned out."""

from ratoon.tasks.logs.problems import Poser, ScoredCohort, split_by_time
from ratoon.tasks.logs.task import LogsTask, Use

__all__ = ["LogsTask", "Poser", "ScoredCohort", "Use", "split_by_time"]
