"""The task ``should-respond``: whether an agent in a chat should answer, keep quiet or stop."""

import logging
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from ratoon.config.settings import Mark
from ratoon.core.episodes import Chat, Message, Outcome, Problem
from ratoon.core.errors import DataError
from ratoon.core.files import read_text
from ratoon.core.messages import split_reasoning
from ratoon.core.task import Policy, Split, Task
from ratoon.core.validation import encodable, validate
from ratoon.formats import calls_of, read_chats, read_records, read_trajectories
from ratoon.formats.files import read_rows
from ratoon.formats.rows import ChatRow, Reading, Record
from ratoon.integrations.elizaos.chats import generate
from ratoon.integrations.elizaos.gate import REASON
from ratoon.integrations.elizaos.prompts import read_room
from ratoon.integrations.elizaos.view import ACTIONS, Action, Channel, Line, Room, view
from ratoon.tasks.builder import (
    BuildContext,
    ConstrainConfig,
    RatingConfig,
    RowsBuilder,
    SavedProblems,
)
from ratoon.tasks.chat import family_of, pose_chat
from ratoon.tasks.classify import LabelledTask
from ratoon.tasks.dataset import Dataset, Files
from ratoon.tasks.detection import holds_logs

logger = logging.getLogger(__name__)

NO_ACTION = "NONE"

RIGHT = 1.0

WRONG = -0.3

QUIET_INSTEAD_OF_STOP = 0.3

UNPARSABLE = -0.5

FORMAT_BONUS = 0.2

_ACTION = re.compile(r"<action>([^<]*)</action>")
_TOON_ACTION = re.compile(r"""(?m)^\s*action: *["']?(\w+)""")
_STOP_WORDS = re.compile(r"(?i)\b(stop|shut up|be quiet|go away)\b")

DEFAULT_TEXT = """\
RESPOND if the last message is to you, STOP if it tells you to stop, else IGNORE.
Reply as <response><reasoning>To whom</reasoning><action>IGNORE</action></response>.

The chat of {{agentName}} (you):
{{providers}}"""

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")

_PLACEHOLDERS = {"agentName", "providers"}

GENERATED: dict[Split, int] = {"train": 4000, "validation": 48, "test": 240}
GENERATED_VIEWS: dict[Split, int] = {"train": 8000, "validation": 100, "test": 600}
DEFAULT_AGENT = "Eliza"
"""Whom a prompt without an answer is taken to be for, unless it says."""

_SETTINGS = {
    "optimizer": "muon",
    "lr_scheduler": "linear",
    "grpo_batch_size": 16,
    "grpo_lr": 2e-4,
}

_GENERATED_SETTINGS = {
    "method": "sft+grpo",
    "lora_layers": 20,
    "sft_steps": 110,
    "sft_batch_size": 16,
    "sft_lr": 4e-3,
    "grpo_steps": 2,
    "validate_every": 55,
}


_VIEW_BATCH = 16
_VIEW_SETTINGS = {
    "method": "sft",
    "max_tokens": 8,
    "sft_batch_size": _VIEW_BATCH,
    "sft_lr": 3e-3,
    "lora_layers": 16,
}
_VIEW_STEPS = 420
"""Enough for the generated cases, and the most that a file gets unless epochs are asked for."""
_GENERATED_SHARE = 0.25
"""Of a file's rows, where it lacks an action and the generator supplies that."""


def read_action(reply: str) -> str:
    """The first action of an XML or TOON reply in upper case, known or not, or ``NONE``."""
    _, answer = split_reasoning(reply)
    found = _ACTION.search(answer) or _TOON_ACTION.search(answer)
    action = (found and found[1].strip().upper()) or NO_ACTION
    return "RESPOND" if action == "REPLY" else action  # ElizaOS 2 takes either


def score_decision(reply: str, label: str) -> Outcome:
    """Score a reply. A word outside the vocabulary is unparsable, and is reported as written."""
    _, reply = split_reasoning(reply)
    action = read_action(reply)
    if action not in ACTIONS:
        decision = UNPARSABLE
    elif action == label:
        decision = RIGHT
    else:
        decision = QUIET_INSTEAD_OF_STOP if (action, label) == ("IGNORE", "STOP") else WRONG
    inside, closed, _ = reply.partition("<response>")[2].partition("</response>")
    valid = bool(closed) and action in ACTIONS and read_action(inside) == action
    valid |= action in ACTIONS and not _ACTION.search(reply)  # TOON has no wrapper
    parts = {"decision": decision, "format": FORMAT_BONUS * valid}
    return Outcome(sum(parts.values()), parts, prediction=action, valid=valid)


@dataclass(frozen=True)
class PromptTemplate:
    """Text with ElizaOS's placeholders, ``{{agentName}}`` and ``{{providers}}``.

    The default puts its fixed text first, where every prompt of a batch can share it.
    """

    text: str = DEFAULT_TEXT
    origin: str = "the prompt template"

    def __post_init__(self) -> None:
        if (found := set(_PLACEHOLDER.findall(self.text))) != _PLACEHOLDERS:
            raise DataError(
                "the placeholders must be {{agentName}} and {{providers}}, but are: "
                + (", ".join(sorted(found)) or "none"),
                self.origin,
            )
        if missing := [word for word in (*ACTIONS, "<action>") if word not in self.text]:
            raise DataError(
                f"it never mentions {', '.join(missing)}, yet replies are scored on "
                f"an <action> of {', '.join(ACTIONS)}",
                self.origin,
            )

    def prompt(self, case: Room) -> str:
        """The user message that asks about a case."""
        lines = [f"{speaker}: {text}" for speaker, text in case.lines]
        providers = "\n".join([f"Channel: {case.channel}", "[RECENT_MESSAGES]", *lines])
        values = {"agentName": case.agent, "providers": providers}
        return _PLACEHOLDER.sub(lambda found: values[found[1]], self.text)

    def reply(self, agent: str, reasoning: str, action: str) -> str:
        """A reply with those elements that the template asks for."""
        elements = {"name": agent, "reasoning": reasoning, "action": action}
        asked = [
            f"<{tag}>{text}</{tag}>" for tag, text in elements.items() if f"<{tag}>" in self.text
        ]
        return f"<response>{''.join(asked)}</response>"


def _pair(line: object) -> object:
    if not isinstance(line, list | tuple):
        raise ValueError('write each line as ["speaker", "text"]')
    return line


class _Case(BaseModel):
    agent: Annotated[str, Field(min_length=1)]
    channel: Annotated[Channel, BeforeValidator(lambda text: str(text).strip().lower())] = "group"
    lines: Annotated[tuple[Annotated[Line, BeforeValidator(_pair)], ...], Field(min_length=1)]
    action: Annotated[Action, BeforeValidator(lambda text: str(text).strip().upper())]
    reason: str = ""


class _CaseRow(NamedTuple):
    case: _Case
    origin: str


_CASE = TypeAdapter(_Case)


def is_case(record: Record) -> bool:
    return {"lines", "action"} <= record.fields.keys()


def holds_cases(path: Path) -> bool:
    with suppress(DataError):  # which reading the whole file will explain
        return any(map(is_case, read_records(path, limit=10).rows))
    return False


class ShouldRespondTask(LabelledTask):
    """Trains on ``files.data`` and tests on ``files.eval_data``; the generator fills the gaps.

    Args:
        files: Cases as the generator makes them, chats, or agents' logs.
        template: Given, cases are put into this prompt, and the model writes a whole reply.
            Otherwise it reads their view, and that of any chat whose prompt is a runtime's.
        format_only: Demonstrate random actions, which teach the format and nothing else.
        by_keywords: Label the prompts that have no answer by a rule, and do not refuse them.
    """

    metric = "balanced accuracy"

    def __init__(
        self,
        files: Files | None = None,
        template: PromptTemplate | None = None,
        *,
        format_only: bool = False,
        min_score: float | None = None,
        constrain: bool = True,
        by_keywords: bool = False,
    ) -> None:
        self._template, self._format_only = template, format_only
        self._constrain, self._by_keywords = constrain, by_keywords
        self._guesses = _even_guesses()
        self._unanswered = 0
        self._splits: dict[Split, list[Problem]] = {}
        if files:
            dataset = Dataset(files, partial(_read, min_score=min_score), self._pose_row)
            self._splits = dataset.splits if files.data else {"test": dataset.splits["test"]}
            self.refused = dataset.refused
        own = [problem for problems in self._splits.values() for problem in problems]
        if template is None and all("view" in problem.row for problem in own):
            self.labels = ACTIONS
            self.defaults = _SETTINGS | _VIEW_SETTINGS | self._prepare_views()
        else:
            brief = not files and template == PromptTemplate()
            of_files = {"method": "sft+grpo" if format_only else "sft"}
            self.defaults = {"max_tokens": 40 if brief else 100, **_SETTINGS} | (
                of_files if "train" in self._splits else _GENERATED_SETTINGS
            )

    @property
    def warnings(self) -> Sequence[str]:
        rule = (
            f"{self._unanswered} prompts have no answer, so a rule labels them: RESPOND if the "
            "last line names the agent, STOP if it also says stop, and else IGNORE. The score is "
            "agreement with that rule."
        )
        return [rule] if self._unanswered else []

    def problems(self, split: Split) -> Sequence[Problem]:
        if split not in self._splits:
            self._guesses = _even_guesses()  # afresh, so that the order of the splits is no matter
            count = (GENERATED if self._template else GENERATED_VIEWS)[split]
            self._splits[split] = self._generated(split, count)
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        assert problem.label is not None
        if "view" not in problem.row:
            return score_decision((await policy(problem.row["messages"])).text, problem.label)
        reply = await policy(problem.row["messages"], labels=ACTIONS if self._constrain else ())
        outcome = score_decision(f"action: {reply.text}", problem.label)
        return replace(outcome, probability=reply.probability)

    def _prepare_views(self) -> dict[str, int]:
        """Add what a file lacks, and give the length of training on views."""
        if not (rows := self._splits.get("train")):
            return {"sft_steps": _VIEW_STEPS}
        if lacking := sorted({*ACTIONS} - {problem.label for problem in rows}):
            rows += (added := self._generated("train", math.ceil(_GENERATED_SHARE * len(rows))))
            logger.info(
                "The data has no %s, so %d generated cases join it.", lacking[0], len(added)
            )
        is_large = len(rows) > _VIEW_STEPS * _VIEW_BATCH
        return {"sft_steps": _VIEW_STEPS} if is_large else {}

    def _generated(self, split: Split, count: int) -> list[Problem]:
        return [
            # A scene's cases share tokens in a batch; a phrasing's cases share errors in a test.
            replace(
                self._pose(
                    f"{split}-{index}", Room(c.agent, c.channel, c.lines), c.action, c.reason
                ),
                family=f"scene-{c.scene}" if split == "train" else c.phrase,
            )
            for index, c in enumerate(generate(split, count, varied=not self._template))
        ]

    def _pose(self, id: str, room: Room, action: str, reason: str = "") -> Problem:
        template = self._template
        asked = {"role": "user", "content": template.prompt(room) if template else view(room)}
        shown = template.reply(room.agent, reason, action) if template else action
        problem = Problem(
            id=id,
            row={"messages": (asked,)} | ({} if template else {"view": True}),
            demonstration=Chat((asked, {"role": "assistant", "content": shown})),
            label=action,
            family=family_of([asked]),
        )
        return self._hide_answer(problem, room.agent)

    def _pose_row(self, row: ChatRow | _CaseRow) -> Problem:
        if isinstance(row, _CaseRow):
            case = row.case
            return self._pose(
                row.origin, Room(case.agent, case.channel, case.lines), case.action, case.reason
            )
        problem, last = pose_chat(row), row.chat.messages[-1]
        room = read_room(problem.row["messages"])
        if last["role"] != "assistant" and self._by_keywords:
            self._unanswered += 1
            label = _by_keywords(room or Room(DEFAULT_AGENT, "group", [("", last["content"])]))
        elif (label := _decision_in(last)) not in ACTIONS:
            advice = "" if last["role"] == "assistant" else ". For prompts alone, use --method grpo"
            raise DataError(
                f"the chat must end in a reply whose action is one of {', '.join(ACTIONS)}, "
                f"but it is {label}{advice}",
                row.origin,
                f"messages[{len(row.chat.messages) - 1}].content",
            )
        if room and not self._template:
            return self._pose(row.origin, room, label)
        return self._hide_answer(replace(problem, label=label), "")

    def _hide_answer(self, problem: Problem, agent: str) -> Problem:
        """Where only the format is to be taught, demonstrate a guess."""
        if not (self._format_only and self._template):
            return problem
        reply = self._template.reply(agent, "Guess", next(self._guesses))
        shown = Chat((*problem.row["messages"], {"role": "assistant", "content": reply}))
        return replace(problem, demonstration=shown)


def _read(path: Path, *, columns: Mapping[str, str], min_score: float | None) -> Reading[Any]:
    if holds_cases(path):
        return read_rows(path, lambda r: _CaseRow(validate(_CASE, encodable(r.fields)), r.origin))
    if path.is_dir() or (not columns and _holds_episodes(path)):
        reading = _read_calls(path)
    else:
        reading = read_chats(path, min_score=min_score, columns=columns)
    rows = [row for row in reading.rows if REASON not in row.chat.messages[-1]["content"]]
    if own := len(reading.rows) - len(rows):
        logger.warning("%s: decisions left out because a gate made them: %d.", path, own)
    return replace(reading, rows=rows)


def _read_calls(path: Path) -> Reading[ChatRow]:
    """The should-respond calls of agents' logs, but not those of episodes that failed."""
    rows, refused = [], []
    for item in read_trajectories([path]):
        if isinstance(item, DataError):
            refused.append(item)
        elif not item.trajectory.failed:
            for number, call in enumerate(calls_of(item.trajectory), 1):
                if read_room(call.chat.messages[:-1]):
                    rows.append(ChatRow(call.chat, None, {}, f"{item.origin}, call {number}"))
    if not rows:
        cause = f" The first record to be refused: {refused[0]}" if refused else ""
        raise DataError(f"holds no should-respond call that can be read.{cause}", str(path))
    return Reading(rows, refused)


def _holds_episodes(path: Path) -> bool:
    """Whether a file is of logs, and not of single chats, which can be read as logs too."""
    with suppress(DataError):
        if any({"messages", "prompt"} & r.fields.keys() for r in read_records(path, limit=10).rows):
            return False
    return holds_logs(path)


def _decision_in(message: Message) -> str:
    if message["role"] != "assistant":
        return NO_ACTION
    for call in message.get("tool_calls") or ():
        if isinstance(said := call["function"]["arguments"].get("shouldRespond"), str):
            return read_action(f"action: {said}")
    return read_action(message["content"])


def _by_keywords(room: Room) -> str:
    last = room.lines[-1][1].rpartition("User:")[2].strip().partition("\n")[0]
    if room.channel != "direct" and room.agent.casefold() not in last.casefold():
        return "IGNORE"
    return "STOP" if _STOP_WORDS.search(last) else "RESPOND"


def _even_guesses() -> Iterator[str]:
    """Random actions, evenly spread, so that a model taught on them favours none."""
    rng = random.Random(0)
    while True:
        yield from rng.sample(ACTIONS, len(ACTIONS))


class ShouldRespondBuilder(RowsBuilder, RatingConfig, ConstrainConfig):
    """The task should-respond."""

    on_rows = True
    earlier_values = MappingProxyType({"view": False})

    view: bool = True
    """For should-respond: read a short view and answer in one word, as serve --gate needs."""
    prompt_template: Path | None = None
    """For should-respond, in place of the view: a file with {{agentName}} and {{providers}}."""
    format_only: Annotated[bool, Mark.TRAINING] = False
    """For should-respond: demonstrate random actions, which teach nothing but the format."""

    def early_defaults(self) -> dict[str, Any]:
        return {"view": False} if self.prompt_template or self.format_only else {}

    def build(self, context: BuildContext) -> Task:
        if self.view:
            self.refuse("it needs --no-view", "prompt_template", "format_only")
        if self.data and not holds_cases(self.data):
            self.refuse("the prompts in --data are used as they are", "prompt_template")
        template = None if self.view else PromptTemplate()
        if path := self.prompt_template:
            template = PromptTemplate(read_text(path).strip(), str(path))
        return ShouldRespondTask(
            self.files(context),
            template,
            format_only=self.format_only,
            min_score=self.min_score,
            constrain=self.constrain,
            by_keywords="rewards" in self.signals,
        )

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        return ShouldRespondTask(constrain=self.constrain)

    @staticmethod
    def recognises(item: Record | str) -> bool:
        return read_action(item) in ACTIONS if isinstance(item, str) else is_case(item)
