"""The rows of each kind of dataset, and writing them as JSON lines, CSV or Parquet."""

import csv
import gzip
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from ratoon.core.episodes import Chat, Message
from ratoon.core.files import replacing, sync
from ratoon.core.trajectories import Trajectory
from ratoon.formats.csv_files import guard_formula
from ratoon.formats.json_text import to_json
from ratoon.formats.log_episodes import content_id
from ratoon.formats.logged import Logged
from ratoon.formats.parquet import WHOLE_RECORD, Column, write_parquet

Row = dict[str, Any]

TRAJECTORY_COLUMNS: dict[str, Column] = {
    **dict.fromkeys(("id", "agent_id", "window_id", "scenario_id", "archetype"), "text"),
    **dict.fromkeys(("start", "end"), "time"),
    "step_count": "integer",
    **dict.fromkeys(("total_reward", "final_pnl"), "number"),
    **dict.fromkeys(("is_training_data", "is_evaluation"), "boolean"),
    WHOLE_RECORD: "text",
}


@dataclass(frozen=True)
class Sample:
    """A call as a chat, with what its trajectory earned."""

    trajectory: Trajectory
    step: int
    call: int | None
    chat: Chat
    score: float | None
    """From 0 to 1."""
    reward: float | None
    """On its own scale, such as money."""
    credit: float | None
    """The call's share of the reward."""

    @property
    def purpose(self) -> str:
        calls = self.trajectory.steps[self.step].calls
        return "action" if self.call is None else calls[self.call].purpose

    @property
    def action_type(self) -> str | None:
        step = self.trajectory.steps[self.step]
        own = None if self.call is None else step.calls[self.call].action_type
        return own or (step.action.type if step.action else None)


@dataclass(frozen=True)
class Pair:
    """Two answers to one prompt, and the mean score of the trajectories that gave the better."""

    chosen: Sample
    rejected: Sample
    score: float


def trajectory_row(logged: Logged) -> Row:
    """The record as it was logged, and for a table the fields that it is worth filtering by."""
    summary = {name: getattr(logged, name) for name in TRAJECTORY_COLUMNS if name != WHOLE_RECORD}
    return summary | {WHOLE_RECORD: logged.text}


def chat_row(sample: Sample) -> Row:
    """The chat and its score."""
    return {
        "messages": sample.chat.messages,
        "tools": sample.chat.tools or None,
        "score": sample.score,
        "reward": sample.reward,
        "archetype": sample.trajectory.archetype,
    }


def call_row(sample: Sample) -> Row:
    """The chat, with where it comes from and what it is credited with."""
    step = sample.trajectory.steps[sample.step]
    return {
        "trajectory_id": sample.trajectory.id,
        "step_number": step.number,
        "call_index": sample.call,
        "purpose": sample.purpose,
        "action_type": sample.action_type,
        "action_success": step.action.success if step.action else None,
        "step_reward": step.reward,
        "attributed_reward": sample.credit,
        **chat_row(sample),
    }


def csv_row(sample: Sample) -> Row:
    """System, prompt and response cells, or JSON ``messages`` if those would lose something."""
    chat, row = sample.chat, dict.fromkeys(("system", "prompt", "response"))
    texts = [message["content"] for message in chat.messages]
    roles = ("system", "user", "assistant")[-len(texts) :]
    plain = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    row |= {"score": sample.score, "reward": sample.reward}
    if plain == list(chat.messages) and all(map(_fits_a_cell, texts)):
        row |= zip(("response", "prompt", "system"), reversed(texts), strict=False)
    else:
        row["messages"] = to_json(chat.messages)
    return row | {"tools": to_json(chat.tools)} if chat.tools else row


def preference_row(pair: Pair) -> Row:
    """The prompt, and the two answers as text unless they call tools."""
    chat = pair.chosen.chat
    return {
        "prompt": chat.messages[:-1],
        "tools": chat.tools or None,
        "chosen": _answer(chat.messages[-1]),
        "rejected": _answer(pair.rejected.chat.messages[-1]),
        "archetype": pair.chosen.trajectory.archetype,
    }


def pairs_of(samples: Iterable[Sample]) -> Iterator[Pair]:
    """Set each prompt's best answer against every worse one, within a window and scenario."""
    prompts: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.reward is not None:
            *prompt, answer = sample.chat.messages
            cohort = sample.trajectory.window_id, sample.trajectory.scenario_id
            prompts[content_id([cohort, prompt, sample.chat.tools])][_gist(answer)].append(sample)
    for answers in prompts.values():
        best, *others = sorted(answers.values(), key=_mean_reward, reverse=True)
        if all(sample.trajectory.failed for sample in best):
            continue
        score = fmean(sample.score for sample in best if sample.score is not None)
        for worse in others:
            if not isclose(_mean_reward(best), _mean_reward(worse)):
                yield Pair(best[0], worse[0], score)


def _mean_reward(samples: list[Sample]) -> float:
    return fmean(sample.reward for sample in samples if sample.reward is not None)


def _gist(answer: Message) -> str:
    """A hash of an answer that ignores surrounding white space and the ids of tool calls."""
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    return content_id([answer["content"].strip(), calls])


def _answer(message: Message) -> str | list[Message]:
    return [message] if "tool_calls" in message else str(message["content"])


def _fits_a_cell(text: str) -> bool:
    return bool(text.strip()) and "\r" not in text and "\0" not in text


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format, which comes before any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def write_rows(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Mapping[str, Column], *, as_csv: bool
) -> None:
    """Stream rows into a file: Parquet if it is named so, and gzipped text if it ends in .gz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, shared=True) as draft:
        if suffix_of(path) == ".parquet":
            write_parquet(draft, rows, columns)
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                if as_csv:
                    _write_csv(file, rows, list(columns))
                else:
                    file.writelines(f"{_line(row)}\n" for row in rows)
        sync(draft)


def _line(row: Mapping[str, Any]) -> str:
    return row.get(WHOLE_RECORD) or to_json({k: v for k, v in row.items() if v is not None})


def _write_csv(file: TextIO, rows: Iterable[Mapping[str, Any]], names: list[str]) -> None:
    csv.writer(file).writerow(names)
    # Quoted, a cell stays whole in a spreadsheet that expects another separator.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = map(row.get, names)
        writer.writerow(guard_formula(cell) if isinstance(cell, str) else cell for cell in cells)
