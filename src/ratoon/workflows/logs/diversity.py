"""How varied a dataset is."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from ratoon.formats import Logged
from ratoon.formats.dataset_rows import Sample
from ratoon.formats.log_episodes import content_id

_FEW_TRAJECTORIES = 3


class Census:
    """Counts trajectories as they stream past."""

    def __init__(self) -> None:
        self.trajectories = 0
        self._steps = 0
        self._agents: set[str] = set()
        self._windows: set[str] = set()
        self._archetypes: Counter[str | None] = Counter()

    def count(self, logged: Logged) -> None:
        self.trajectories += 1
        self._steps += logged.step_count
        self._agents.add(logged.agent_id)
        self._windows.add(logged.window_id)
        self._archetypes[logged.archetype] += 1

    def diversity(self) -> dict[str, Any]:
        return {
            "trajectories": self.trajectories,
            "agents": len(self._agents),
            "windows": len(self._windows),
            "archetypes": _tally(self._archetypes.elements()),
            "steps": self._steps,
        }


def diversity_of(samples: Sequence[Sample]) -> dict[str, Any]:
    """Counts of what differs among the samples, and the spread of their scores."""
    trajectories = {sample.trajectory.id: sample.trajectory for sample in samples}.values()
    scores = [sample.score for sample in samples if sample.score is not None]
    return {
        "trajectories": len(trajectories),
        "agents": len({trajectory.agent_id for trajectory in trajectories}),
        "windows": len({trajectory.window_id for trajectory in trajectories}),
        "archetypes": _tally(trajectory.archetype for trajectory in trajectories),
        "distinct_prompts": len({content_id(sample.chat.messages[:-1]) for sample in samples}),
        "distinct_answers": len({content_id(sample.chat.messages[-1]) for sample in samples}),
        "purposes": _tally(sample.purpose for sample in samples),
        "action_types": _tally(sample.action_type for sample in samples),
        "scores": _spread(scores) if scores else {},
        "unscored": len(samples) - len(scores),
    }


def shortcomings(diversity: dict[str, Any]) -> Iterator[str]:
    """The ways in which samples of this `diversity_of` are too alike to teach much."""
    if diversity["trajectories"] < _FEW_TRAJECTORIES:
        yield f"it comes from fewer than {_FEW_TRAJECTORIES} trajectories"
    if diversity["distinct_answers"] == 1:
        yield "every answer is the same"
    if len(diversity["action_types"]) == 1:
        yield "every action is of one type"
    if diversity["scores"].get("deviation") == 0:
        yield "every score is the same"


def _spread(scores: Sequence[float]) -> dict[str, float]:
    return {
        "mean": fmean(scores),
        "deviation": pstdev(scores),
        "min": min(scores),
        "max": max(scores),
    }


def _tally(names: Iterable[str | None]) -> dict[str, int]:
    return dict(Counter(filter(None, names)).most_common())
