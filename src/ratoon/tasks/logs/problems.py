"""Scored trajectories as problems. A prompt is the recorded one, and so holds no hindsight."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ratoon.core.episodes import Chat, Outcome, Problem, RecordedCall, Recording
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Split
from ratoon.core.trajectories import Cohort, Trajectory
from ratoon.formats.logged import CallExample
from ratoon.rewards import credit
from ratoon.tasks.dataset import TEST, VALIDATION

GROUP_SIZE = 8
"""The target size of a group of captured calls. Fewer than twice as many are not split."""


@dataclass(frozen=True)
class ScoredCohort:
    """A cohort, and the reward of each of its trajectories."""

    cohort: Cohort
    rewards: Sequence[float | None]

    @property
    def name(self) -> str:
        return f"{self.cohort.window_id}_{self.cohort.scenario_id or 'default'}"


def split_by_time(cohorts: Sequence[Cohort], *, test: bool = True) -> dict[Split, list[Cohort]]:
    """Hold out the latest windows for the test, and those before them for validation.

    Args:
        cohorts: Oldest first. If all are of one window, its last scenarios are held out.
        test: Whether a test is needed, or there is one already.
    """
    windows = [list(window) for _, window in groupby(cohorts, lambda cohort: cohort.window_id)]
    if len(windows) == 1:
        windows = [[cohort] for cohort in cohorts]
    tested = len(windows) - test * math.ceil(TEST.share * len(windows))
    trained = tested - math.floor(VALIDATION.share * tested)
    parts: dict[Split, list[list[Cohort]]] = {
        "train": windows[:trained],
        "validation": windows[trained:tested],
        "test": windows[tested:],
    }
    return {split: [c for window in part for c in window] for split, part in parts.items()}


@dataclass
class ProblemMaker:
    """Turns cohorts into problems.

    Attributes:
        calls_of: The calls of a trajectory that are trained.
        top_share: The share of each cohort, from its best, that supervised training imitates.
            Ties at the cut are included, except at the lowest reward where rewards differ.
        counts: How many ``trajectories`` were seen, and how many were ``silent``: without a call.
    """

    calls_of: Callable[[Trajectory], Iterable[CallExample]]
    top_share: float = 1.0
    counts: Counter[str] = field(default_factory=Counter)

    def by_cohort(self, scored: ScoredCohort) -> list[Problem]:
        """One problem, whose recordings are the cohort's episodes."""
        if not (found := list(self._recordings(scored))):
            return []
        trajectory, examples, _ = found[0]
        recordings = tuple(recording for _, _, recording in found)
        row = _row(trajectory, examples[0])
        role = _shared({trajectory.archetype for trajectory, _, _ in found})
        name = scored.name
        return [Problem(name, row, recordings=recordings, family=name, archetype=role)]

    def by_prompt(self, scored: ScoredCohort) -> list[Problem]:
        """A problem for each distinct prompt, whose recordings are the answers that it got."""
        problems: dict[str, Problem] = {}
        roles: dict[str, set[str | None]] = defaultdict(set)
        for trajectory, examples, recording in self._recordings(scored):
            for example in examples:
                key = prompt_key(example.chat)
                name = f"{trajectory.id}, step {example.step}, call {example.call or 0}"
                problem = problems.get(key) or Problem(name, _row(trajectory, example))
                answer = replace(recording, calls=(RecordedCall(example.chat),))
                recordings = (*problem.recordings, answer)
                roles[key].add(trajectory.archetype)
                problems[key] = replace(
                    problem,
                    recordings=recordings,
                    family=scored.name,
                    archetype=_shared(roles[key]),
                )
        return list(problems.values())

    def _recordings(
        self, scored: ScoredCohort
    ) -> Iterator[tuple[Trajectory, list[CallExample], Recording]]:
        """The trajectories that have calls, from the best to those without a score."""
        ranked = sorted(
            zip(scored.cohort.trajectories, scored.rewards, strict=True),
            key=lambda pair: math.inf if pair[1] is None else -pair[1],
        )
        known = [reward for _, reward in ranked if reward is not None]
        top = known[: math.ceil(self.top_share * len(known))]
        top = [reward for reward in top if reward > known[-1]] or top
        for trajectory, reward in ranked:
            examples = list(self.calls_of(trajectory))
            self.counts.update(trajectories=1, silent=not examples)
            if examples:
                imitate = not trajectory.failed and (self.top_share == 1 or reward in top)
                calls = _credited(trajectory, examples)
                yield trajectory, examples, Recording(calls, Outcome(reward), imitate)


def prompt_key(chat: Chat) -> str:
    """The same for chats that differ only in their last reply."""
    return fingerprint([chat.messages[:-1], chat.tools])


def _shared(archetypes: set[str | None]) -> str | None:
    return next(iter(archetypes)) if len(archetypes) == 1 else "(mixed)"


def _credited(trajectory: Trajectory, examples: Sequence[CallExample]) -> tuple[RecordedCall, ...]:
    keys = [(example.step, example.call or 0) for example in examples]
    gain, loss = credit(trajectory, 1.0, keys), credit(trajectory, -1.0, keys)
    return tuple(
        RecordedCall(example.chat, praise=gain[key], blame=-loss[key])
        for example, key in zip(examples, keys, strict=True)
    )


def _row(trajectory: Trajectory, example: CallExample) -> dict[str, Any]:
    """A prompt, and in ``fields`` what a reward function may know of it, hindsight included."""
    *messages, answer = example.chat.messages
    fields = {
        "response": answer["content"],
        "window_id": trajectory.window_id,
        "scenario_id": trajectory.scenario_id,
        "step": example.step,
        "state": dict(trajectory.steps[example.step].state),
        "metadata": dict(trajectory.metadata),
    }
    return {"messages": tuple(messages), "tools": example.chat.tools, "fields": fields}


def separate_calls(
    cohorts: Sequence[Cohort], captured: Collection[str]
) -> tuple[list[Cohort], list[Trajectory]]:
    """The cohorts that were logged as such, and the captured trajectories, oldest first."""
    calls = [t for cohort in cohorts for t in cohort.trajectories if t.id in captured]
    logged = [cohort for cohort in cohorts if cohort.trajectories[0].id not in captured]
    return logged, sorted(calls, key=lambda trajectory: (trajectory.start, trajectory.id))


def split_calls(calls: Sequence[Trajectory]) -> tuple[list[Trajectory], list[Trajectory]]:
    """Split calls by time into training and test. A scenario that forms one group stays whole."""
    sizes = Counter(map(_scenario, calls))
    units: dict[Hashable, list[Trajectory]] = defaultdict(list)
    for call in calls:
        stays_whole = call.scenario_id and sizes[_scenario(call)] < 2 * GROUP_SIZE
        units[_scenario(call) if stays_whole else call.id].append(call)
    ordered = list(units.values())
    cut = len(ordered) - math.ceil(TEST.share * len(ordered))
    return [t for unit in ordered[:cut] for t in unit], [t for unit in ordered[cut:] for t in unit]


def group_calls(calls: Sequence[Trajectory]) -> list[Cohort]:
    """Group calls by scenario, or else by prompt. Calls that match no other are grouped by time.

    The mean reward of unrelated calls is a noisier baseline than that of one problem, but it adds
    no more bias, so the update still favours the answers with higher rewards.
    """
    attempts: dict[Hashable, list[Trajectory]] = defaultdict(list)
    for call in calls:
        attempts[_scenario(call) if call.scenario_id else _prompt(call)].append(call)
    peers = [same for same in attempts.values() if len(same) > 1]
    others = [same[0] for same in attempts.values() if len(same) == 1]
    return [cohort for members in (*peers, others) if members for cohort in _cut(members)]


def _cut(members: Sequence[Trajectory]) -> Iterator[Cohort]:
    count = max(1, len(members) // GROUP_SIZE)
    for index in range(count):
        group = tuple(members[index * len(members) // count : (index + 1) * len(members) // count])
        yield Cohort(group[0].window_id, f"group of {group[0].id}", group)


def _scenario(call: Trajectory) -> tuple[str, str | None]:
    return call.window_id, call.scenario_id


def _prompt(call: Trajectory) -> str:
    first = call.steps[0].calls[0]
    return fingerprint([first.messages, first.tools])
