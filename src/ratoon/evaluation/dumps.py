"""An evaluation's rollouts as files to read, and as data that `train` takes."""

import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Episode, Group, Outcome, Problem, is_tie
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.files import check_empty, write_atomically
from ratoon.core.seeds import derive_seed, fingerprint
from ratoon.evaluation.eval_sets import EvalSet
from ratoon.evaluation.evaluator import RECORDED_METRICS
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.settings import EvalConfig
from ratoon.evaluation.trained_on import held_out_fields
from ratoon.formats.chats import to_chat_row, to_preference_row
from ratoon.formats.json_text import parse_json, to_json
from ratoon.formats.rows import Record
from ratoon.formats.writing import write_rows

FORMAT_VERSION = 1

Row = dict[str, Any]

_THRESHOLDS = {"success_at": 0.7, "failure_below": 0.3}
_THRESHOLDS_OF_PROFIT = {"success_at": math.ulp(0), "failure_below": 0.0}


@dataclass(frozen=True)
class Sorting:
    """Which rollouts go into which file. Scores are the task's headline ones."""

    share: float
    success_at: float
    failure_below: float
    pair_gap: float


@dataclass(frozen=True)
class Dump:
    folder: Path
    sorting: Sorting
    rows: dict[str, int]
    """For each file, by its name less ``.jsonl``."""
    left_out: dict[str, int]
    """Of the files to train on: rows that repeat another, or whose answer is cut off or empty."""

    def summary(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self), "folder": str(self.folder)}


def write_dump(
    folder: Path,
    groups: Sequence[Group],
    evaluation: Evaluation,
    sorting: Sorting,
    origin: Callable[[Problem], Mapping[str, Any]],
) -> Dump:
    """Write the groups that a suite played. ``origin`` gives the fields that each row ends with."""
    trials = iter(evaluation.trials)
    rollouts, successful, failed, chats, pairs = [], [], [], [], []
    for group in groups:
        played = [(episode, next(trials)) for episode in group.episodes]
        source = _kind(played[0][1]) | dict(origin(group.problem))
        for episode, trial in played:
            rollouts.append(row := _rollout(episode, trial) | source)
            if trial.value is None or trial.value < sorting.failure_below:
                failed.append(row)
            elif trial.value >= sorting.success_at:
                successful.append(row)
                chats.append(None if episode.cut_off else _chat(episode) | source)
        for better, worse in _pairs(group.problem, played, sorting.pair_gap):
            pairs.append((pair := _pair(better, worse)) and pair | source)

    files = {
        "sampled": _sample(rollouts, sorting.share),
        "successful": successful,
        "failed": failed,
        "supervised": _usable(chats, to_chat_row),
        "preferences": _usable(pairs, to_preference_row),
    }
    for name, rows in files.items():
        write_rows(folder / f"{name}.jsonl", rows, {}, as_csv=False)
    sizes = {name: len(rows) for name, rows in files.items()}
    offered = {"supervised": len(chats), "preferences": len(pairs)}
    dump = Dump(folder, sorting, sizes, {name: n - sizes[name] for name, n in offered.items()})
    write_atomically(folder / "dump.json", json.dumps(dump.summary(), indent=2))
    return dump


def _kind(trial: Trial) -> Row:
    return {"problem": trial.problem, "archetype": trial.archetype, "difficulty": trial.level}


def _chat(episode: Episode) -> Row:
    return {"messages": episode.messages, "tools": episode.tools or None}


def _rollout(episode: Episode, trial: Trial) -> Row:
    names = ("parts", "label", "prediction", "valid", "cut_off", "error")
    verdict = {name: getattr(trial, name) for name in names}
    said = _chat(episode) | ({"earlier": episode.earlier} if episode.earlier else {})
    return said | {"score": trial.value, "reward": episode.reward} | verdict


def _sample(rows: Sequence[Row], share: float) -> list[Row]:
    """Pick the same indices every time, so that two dumps of a suite line up."""
    rng = random.Random(derive_seed("dump", len(rows)))
    chosen = rng.sample(range(len(rows)), math.ceil(round(share * len(rows), 9)))
    return [rows[index] for index in sorted(chosen)]


def _pairs(
    problem: Problem, played: Sequence[tuple[Episode, Trial]], gap: float
) -> Iterator[tuple[Episode, Episode]]:
    scored = tuple(replace(episode, outcome=Outcome(trial.value)) for episode, trial in played)
    for better, worse in Group(problem, scored).pairs():
        found = (better.reward or 0) - (worse.reward or 0)
        if found >= gap or is_tie([found, gap]):
            yield better, worse


def _pair(better: Episode, worse: Episode) -> Row | None:
    """A preference row from the first message that differs. `_usable` drops it if not a reply."""
    turns = enumerate(zip(better.messages, worse.messages, strict=False))
    index = next((index for index, (one, other) in turns if one != other), None)
    if not index or better.cut_off:
        return None
    return {
        "prompt": better.messages[:index],
        "chosen": [better.messages[index]],
        "rejected": [worse.messages[index]],
        "tools": better.tools or None,
        "chosen_score": better.reward,
        "rejected_score": worse.reward,
    }


def _usable(rows: Sequence[Row | None], read: Callable[[Record], object]) -> list[Row]:
    """The distinct rows that training's own reader takes."""
    kept: dict[str, Row] = {}
    for row in filter(None, rows):
        try:
            read(Record(parse_json(to_json(row)), ""))
        except DataError:
            continue
        said = [row.get(name) for name in ("messages", "prompt", "chosen", "rejected", "tools")]
        kept.setdefault(fingerprint(said), row)
    return list(kept.values())


class DumpSetup:
    """Checks a dump's settings and makes its folder, before any rollout is played."""

    def __init__(self, eval_set: EvalSet[EvalConfig]) -> None:
        self._config = config = eval_set.config
        assert config.dump is not None
        if (metric := eval_set.task.metric) in RECORDED_METRICS:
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
