"""From settings to a dump of an evaluation's rollouts."""

import math

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import ConfigError
from ratoon.core.files import check_empty
from ratoon.evaluation import Evaluation
from ratoon.evaluation.dumps import Dump, Sorting, write_dump
from ratoon.evaluation.suite import RECORDED_METRICS
from ratoon.workflows.exams.exam import Exam
from ratoon.workflows.running.trained_on import held_out_fields
from ratoon.workflows.settings.exam import EvalConfig

_THRESHOLDS = {"success_at": 0.7, "failure_below": 0.3}
_THRESHOLDS_OF_PROFIT = {"success_at": math.ulp(0), "failure_below": 0.0}


class DumpSetup:
    """Checks a dump's settings and makes its folder, before any rollout is played."""

    def __init__(self, exam: Exam[EvalConfig]) -> None:
        self._config = config = exam.config
        assert config.dump is not None
        if (metric := exam.task.metric) in RECORDED_METRICS:
            raise ConfigError(f"--dump does not apply here: {metric} draws no answers.")
        usual = _THRESHOLDS_OF_PROFIT if metric == "mean profit" else _THRESHOLDS
        limits = usual | config.model_dump(include=set(usual), exclude_none=True)
        self._sorting = Sorting(share=config.dump_share, pair_gap=config.pair_gap, **limits)
        if self._sorting.failure_below > self._sorting.success_at:
            raise ConfigError(
                f"--failure-below, {limits['failure_below']:.4g}, is above --success-at, so a "
                "rollout could be both. Give the two together."
            )
        self._folder = folder = config.dump.resolve()
        check_empty(folder, flag="--dump")
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, groups: list[Group], evaluation: Evaluation) -> Dump:
        return write_dump(self._folder, groups, evaluation, self._sorting, self._origin)

    def _origin(self, problem: Problem) -> dict[str, dict[str, str]]:
        config = self._config
        if config.split == "train":
            return {}
        source = f"the suite {config.suite}" if config.suite else f"a test of {config.task}"
        return held_out_fields(source, problem)
