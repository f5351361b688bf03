"""Which problems some weights were trained on, so that a score on those is not taken for unseen."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ratoon.core.episodes import Problem
from ratoon.core.errors import ModelError
from ratoon.core.seeds import fingerprint
from ratoon.tasks.dataset import HELD_OUT, fields_of

logger = logging.getLogger(__name__)

FILE = "trained_on.json"
FORMAT_VERSION = 1

Weights = Path | str | None
"""An adapter's or a model's folder. A hub name, like nothing, says nothing of its training."""


def mark(problem: Problem) -> str:
    """A name for the problem and those like it, which gives nothing of its content away."""
    return fingerprint(problem.family or [problem.id, problem.row])


def held_out_fields(source: str, problem: Problem) -> dict[str, dict[str, str]]:
    """What a dumped row carries, through any copying, mixing and filtering of its file."""
    return {HELD_OUT: {"source": source, "mark": mark(problem)}}


def marks_of(trained: Sequence[Problem]) -> set[str]:
    """Those of training problems, and of the problems that they were dumped from.

    A problem with no content is only its seed, which is another in every test.
    """
    own = {mark(problem) for problem in trained if problem.family or problem.row}
    return own | {name for _, name in _dumped(trained)}


def leaks(trained: Sequence[Problem]) -> list[str]:
    """A warning for each suite or held-out split that training rows were dumped from."""
    return [
        f"{rows} of the training rows are rollouts of {source}, whose score will flatter these "
        "weights. To keep it unseen, train on a dump of --split train."
        for source, rows in Counter(source for source, _ in _dumped(trained)).items()
    ]


def write_trained_on(folder: Path, marks: Iterable[str]) -> None:
    """Leave the marks beside the weights."""
    (folder / FILE).write_text(json.dumps({"version": FORMAT_VERSION, "marks": sorted(marks)}))


def read_trained_on(*weights: Weights) -> set[str]:
    """The marks that `train` left beside any of these."""
    files = (Path(folder).expanduser() / FILE for folder in weights if folder)
    return {name for file in files if file.is_file() for name in _read(file)}


def count_trained_on(problems: Sequence[Problem], *weights: Weights) -> int:
    """How many of the problems these weights met in training."""
    marks = read_trained_on(*weights)
    return sum(mark(problem) in marks for problem in problems) if marks else 0


def warn_if_trained_on(name: str, problems: Sequence[Problem], *weights: Weights) -> int:
    """`count_trained_on`, with a warning about the policy of that name unless it is 0."""
    if seen := count_trained_on(problems, *weights):
        logger.warning(
            "%s was trained on %d of these %d problems, or on rollouts of them, so the score "
            "flatters it. Score problems that were held out, as --split test does.",
            name,
            seen,
            len(problems),
        )
    return seen


def _dumped(problems: Iterable[Problem]) -> Iterator[tuple[str, str]]:
    for problem in problems:
        match fields_of(problem).get(HELD_OUT):
            case {"source": str(source), "mark": str(name)}:
                yield source, name


def _read(file: Path) -> list[str]:
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        record = None
    match record:
        case {"version": version, "marks": list(marks)} if version == FORMAT_VERSION:
            return list(map(str, marks))
    raise ModelError(
        f"{file} is damaged, or from a newer Ratoon. It lists what the weights were trained on; "
        "without the file they count as trained on nothing."
    )
