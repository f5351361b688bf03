"""A task of the user's own: a subclass of `Task`, or one async function."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, DataError, TaskError, describe
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Policy, Score, Split, Task
from ratoon.formats import read_records
from ratoon.formats.chats import prompt_key, to_prompt
from ratoon.formats.rows import NAMES, Parts, Reading, Record, plain
from ratoon.tasks.builder import BuildContext, RowsBuilder, SavedProblems, TakesRubric
from ratoon.tasks.dataset import Dataset, Files
from ratoon.tasks.user_code import check_arguments

_MIN_DISTINCT_PROMPTS = 5
"""With fewer, the prompts may be templates, and other columns may hold the real problem."""
_PROMPT_COLUMNS = ("problem", "query", "task", "text")
_ID_COLUMN = re.compile(r"(?i:(.*[\s_-])?(id|uu?id|guid|idx|index|timestamp))|.*[a-z]I[dD]")
_NON_PROMPT_COLUMNS = {
    *(plain(name) for role in ("response", "answer", "reasoning", "score") for name in NAMES[role]),
    *("solution", "target", "expected", "gold", "groundtruth", "reference", "explanation"),
    *("row", "line", "createdat", "updatedat", "source", "split", "annotator", "metadata"),
}

PlayFunction = Callable[[Problem, Policy], Awaitable[Score]]

SEEDED_PROBLEMS: dict[Split, int] = {"train": 10_000, "validation": 50, "test": 200}


class Families:
    """Gives rows with the same prompt the same family, so that they stay in the same split."""

    def __init__(self) -> None:
        self._asked: Callable[[Record], object] | None = None
        self._names: dict[str, str] = {}

    def meet(self, records: Sequence[Record]) -> None:
        """Take in a file's rows. The first file settles which columns make a prompt."""
        self._asked = self._asked or _what_is_asked(records)
        # A family is named after one of its rows, and after the same one in any order.
        for name, asked in sorted((fingerprint(r.fields), self._key(r)) for r in records):
            self._names.setdefault(asked, name)

    def name(self, record: Record) -> str:
        """The family of a row that was passed to `meet`."""
        return self._names[self._key(record)]

    def _key(self, record: Record) -> str:
        assert self._asked
        return fingerprint(self._asked(record))


def _what_is_asked(records: Sequence[Record]) -> Callable[[Record], object]:
    prompts, rests, rows = (
        len({fingerprint(asked(record)) for record in records})
        for asked in (_prompt, _without_ids_and_answers, _whole)
    )
    is_plain = prompts == rows or (1 < prompts >= rests and any(map(_stated_prompt, records)))
    named = records[0].columns.get("prompt")
    if named == "":
        return _without_ids_and_answers if rests >= _MIN_DISTINCT_PROMPTS else _whole
    if named or is_plain or prompts >= _MIN_DISTINCT_PROMPTS:
        return _prompt
    raise DataError(
        f"these {len(records)} rows seem to have only {prompts} different prompts, so a test "
        "prompt could be a training one too. Name the prompts' column with --columns prompt=NAME, "
        "or give --columns prompt= if the other columns make each row a problem of its own",
        records[0].origin,
    )


def _prompt(record: Record) -> object:
    return _stated_prompt(record) or _without_ids_and_answers(record)


def _stated_prompt(record: Record) -> object:
    parts = Parts(record)
    if source := prompt_key(parts):
        with suppress(DataError):
            turns = to_prompt(parts, source)
            return [turn["content"].split() for turn in turns if turn["role"] == "user"]
        return record.fields[source]
    # One word in such a column names a kind of problem, and is not the problem.
    return {k: v for k, v in record.fields.items() if plain(k) in _PROMPT_COLUMNS and " " in str(v)}


def _without_ids_and_answers(record: Record) -> dict[str, Any]:
    fields = record.fields.items()
    return {
        k: v
        for k, v in fields
        if plain(k) not in _NON_PROMPT_COLUMNS and not _ID_COLUMN.fullmatch(k)
    }


def _whole(record: Record) -> dict[str, Any]:
    return record.fields


class FunctionTask(Task):
    """Plays the rows of a file or, without one, problems that are only a seed.

    Without a file, ``tests`` can raise the number of test problems above the default.
    """

    def __init__(self, play: PlayFunction, files: Files | None = None, tests: int = 0) -> None:
        self._play = play
        if files:
            dataset = _dataset(files)
            self._splits, self.refused = dataset.splits, dataset.refused
        else:
            sizes: dict[Split, int] = {
                **SEEDED_PROBLEMS,
                "test": max(SEEDED_PROBLEMS["test"], tests),
            }
            self._splits = {
                split: [Problem(f"{split}-{index}") for index in range(count)]
                for split, count in sizes.items()
            }

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        # Episodes run side by side, and one may append to a list in its row.
        return await self._play(replace(problem, row=copy.deepcopy(problem.row)), policy)


def _dataset(files: Files) -> Dataset[Record]:
    families = Families()

    def read(path: Path, **options: Any) -> Reading[Record]:
        reading = read_records(path, **options)
        families.meet(reading.rows)
        return reading

    def pose(record: Record) -> Problem:
        return Problem(record.origin, record.fields, family=families.name(record))

    return Dataset(files, read, pose)


class OwnBuilder(RowsBuilder, TakesRubric):
    """A function of a policy or of a client, a subclass of `Task`, or an instance of one."""

    def build(self, context: BuildContext) -> Task:
        name = str(self.task)
        return _as_task(context.code.task(name), name, self.files(context), self.eval_size or 0)

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        return _as_task(context.code.task(str(self.task)), str(self.task), None, 0)


def _as_task(found: object, name: str, files: Files | None, tests: int) -> Task:
    if inspect.isfunction(found) and list(inspect.signature(found).parameters)[1:2] == ["client"]:
        check_arguments(found, name, ["problem", "client"])
        return FunctionTask(partial(_play_agent, found), files, tests)
    if inspect.iscoroutinefunction(found):
        check_arguments(found, name, ["problem", "policy"])
        return FunctionTask(found, files, tests)
    if inspect.isclass(found) and issubclass(found, Task):
        try:
            found = found()
        except Exception as error:
            raise TaskError(f"Cannot create {name}: {describe(error)}") from error
    if not isinstance(found, Task):
        raise ConfigError(
            f"{name} is neither a ratoon.Task nor an `async def name(problem, policy)`, "
            "nor a function of `(problem, client)`."
        )
    if files:
        raise ConfigError(f"{name} lists its own problems, so it takes no data files.")
    return found


async def _play_agent(agent: Callable[..., Any], problem: Problem, policy: Policy) -> Score:
    from ratoon.rollout.client import run_agent  # `openai` takes a second to import

    score: Score = await run_agent(partial(agent, problem), policy)
    return score
