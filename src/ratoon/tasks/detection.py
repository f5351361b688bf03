"""Working out the task from what a data file holds."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ratoon.config.plugins import TASKS, load_all
from ratoon.core.errors import ConfigError, DataError
from ratoon.formats import COLUMN_ROLES, Logged, read_trajectories
from ratoon.formats.chats import to_chat_row
from ratoon.formats.files import read_rows
from ratoon.formats.labelled import find_columns, is_free_text
from ratoon.formats.log_chats import is_art_row
from ratoon.formats.rows import NAMES, ChatRow, Parts, Record
from ratoon.rewards.builder import RubricConfig
from ratoon.tasks.builder import LabelsConfig, ProblemsConfig, RewardConfig, RowsConfig
from ratoon.tasks.chat import family_of

logger = logging.getLogger(__name__)

SAMPLE = 2000
"""How many records are inspected. Labelled texts are read whole, as they are often sorted."""

_HEADERS = tuple(name for role in NAMES if role != "score" for name in NAMES[role])


@dataclass(frozen=True)
class _Kind:
    """What a file may hold, and the settings that train on it."""

    words: str
    task: str
    more: Mapping[str, Any] = field(default_factory=dict)

    @property
    def flags(self) -> str:
        flags = f"--task {self.task}"
        if columns := [pair for pair in self.more.get("columns", {}).items() if pair[1]]:
            flags += " --columns " + shlex.quote(",".join(map("=".join, columns)))
        return flags + (f" --method {self.more['method']}" if "method" in self.more else "")


_LOGS = _Kind("agents' logs", "logs")
_CHATS = _Kind("chats to imitate", "chat")
_PROMPTS = _Kind("prompts", "chat")
_PAIRS = _Kind("preference pairs", "chat", {"method": "dpo"})


class Clues(ProblemsConfig, RowsConfig, RewardConfig, RubricConfig, LabelsConfig):
    """The settings that bear on what a file is taken for."""


def detected(given: Clues) -> dict[str, Any]:
    """The task, and a classifier's columns, where the settings have data but leave those out.

    Raises:
        ConfigError: The file can be read in several ways.
    """
    path, columns, task = given.data or given.eval_data, given.columns, given.task
    if path is None or task not in (None, "classify") or (task and {"text", "label"} <= {*columns}):
        return {}
    check_parts(columns, task)
    if task or given.labels or "text" in columns or {*columns} == {"label"}:
        kinds = [_labelled(path, columns, needs_labels=not given.labels)]
    else:
        kinds = _kinds(path, columns, rewarded=bool(given.reward or given.rubric))
    if len(kinds) > 1:
        ways = "".join(f"\n  {kind.words}: {kind.flags}" for kind in kinds)
        raise ConfigError(f"{path} can be read in several ways. Add the flags of one:{ways}")
    (kind,) = kinds
    logger.info("%s holds %s: %s.", path, kind.words, kind.flags)
    return {"task": kind.task, **kind.more} | ({"method": given.method} if given.method else {})


def check_parts(columns: Mapping[str, str], task: str | None) -> None:
    """Refuse a column for a part that the task's rows, or those of any task, do not have."""
    labelled = ("text", "label")
    parts = {"classify": labelled, None: (*labelled, *COLUMN_ROLES)}.get(task, COLUMN_ROLES)
    if unknown := sorted(columns.keys() - parts):
        raise ConfigError(
            f"--columns: a row has no part {unknown[0]!r} here. Write part=column, where the part "
            f"is one of {', '.join(parts)}."
        )


def _kinds(path: Path, columns: Mapping[str, str], *, rewarded: bool) -> list[_Kind]:
    if path.is_dir():
        return [_LOGS]
    try:
        records = read_rows(path, lambda record: record, _HEADERS, columns, SAMPLE).rows
    except DataError:
        if not columns and holds_logs(path):  # an export of many may be one huge record
            return [_LOGS]
        raise
    if _most([Parts(r).filled("chosen") and Parts(r).filled("rejected") for r in records]):
        return [_PAIRS]
    if recognised := _recognised(records):
        return recognised
    chats = [chat for chat in map(_as_chat, records) if chat]
    if 2 * len(chats) >= len(records):
        return _of_chats(chats, path, columns, rewarded)
    if not columns and ("trajectoryId" in records[0].fields or holds_logs(path)):
        return [_LOGS]
    if chats or columns or _most([Parts(record).keys("messages") for record in records]):
        return [_CHATS]  # whose reader says what is wrong with each row
    return [_labelled(path, columns)]


def _of_chats(
    chats: Sequence[ChatRow], path: Path, columns: Mapping[str, str], rewarded: bool
) -> list[_Kind]:
    if rewarded:
        return [_PROMPTS]
    answers = list(map(_answer, chats))
    if recognised := _recognised(answers):
        return recognised

    labelled = []
    if not columns and not (all(answers) and is_free_text(answers)):
        with suppress(ConfigError):
            labelled = [_labelled(path, columns)]
    if not any(answers):
        return labelled or [_PROMPTS]

    # Answers to one prompt with different scores can be compared, which is how logs are learned.
    scores = defaultdict(set)
    for chat in chats:
        scores[family_of(chat.chat.messages)].add(chat.score)
    if _most([len(found - {None}) > 1 for found in scores.values()]):
        return [_Kind("chats, of which to imitate the good", "chat"), _Kind("scored logs", "logs")]
    answered_in = {name for role in ("response", "answer") for name in NAMES[role]}
    imitated = _Kind(_CHATS.words + _unseen(_unread(chats)), "chat")
    return [imitated, *(k for k in labelled if k.more["columns"]["label"].lower() in answered_in)]


def _recognised(items: Sequence[Record | str]) -> list[_Kind]:
    """The registered tasks that recognise most of these records or answers."""
    builders = load_all(TASKS).items()
    own = (task for task, kind in builders if _most(list(map(kind.recognises, items))))
    return [_Kind(f"{task} cases", task) for task in own]


def _unread(chats: Sequence[ChatRow]) -> list[str]:
    """The columns whose text mostly appears in no message, so that the model would not see it."""
    absent = defaultdict(list)
    for row in chats:
        turns = (*row.chat.messages, row.answer or {})
        said = "\n".join(
            value for turn in turns for value in turn.values() if isinstance(value, str)
        )
        for name, value in row.fields.items():
            if isinstance(value, str) and name not in (row.scored_by, "history"):
                absent[name].append(value.strip() not in said)
    return [name for name, signs in absent.items() if _most(signs)]


def _unseen(names: Sequence[str]) -> str:
    return f" (and {', '.join(map(repr, names[:8]))}, which the model will not see)" * bool(names)


def _labelled(path: Path, columns: Mapping[str, str], *, needs_labels: bool = True) -> _Kind:
    found, others = find_columns(path, columns, needs_labels=needs_labels)
    words = "labelled texts" if found["label"] else "texts to label"
    return _Kind(words + _unseen(others), "classify", {"columns": {**found, **columns}})


def _as_chat(record: Record) -> ChatRow | None:
    with suppress(DataError):
        return None if is_art_row(record.fields) else to_chat_row(record)
    return None


def _answer(row: ChatRow) -> str:
    last = row.answer or row.chat.messages[-1]
    return str(last["content"] or last.get("tool_calls")) if last["role"] == "assistant" else ""


def holds_logs(path: Path) -> bool:
    return any(isinstance(item, Logged) for item in islice(read_trajectories([path]), 10))


def _most(signs: Sequence[object]) -> bool:
    return 2 * sum(map(bool, signs)) > len(signs)
