"""The task ``should-respond``: whether an agent in a chat should answer, keep quiet or stop."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from ratoon.config.settings import Mark
from ratoon.core.episodes import Chat, Outcome, Problem
from ratoon.core.errors import DataError
from ratoon.core.files import read_text
from ratoon.core.task import Policy, Split, Task
from ratoon.core.validation import encodable, validate
from ratoon.formats import read_chats, read_records
from ratoon.formats.files import read_rows
from ratoon.formats.rows import ChatRow, Reading, Record
from ratoon.integrations.elizaos.chats import Action, Case, Channel, generate
from ratoon.tasks.builder import BuildContext, RatingConfig, RowsBuilder, SavedProblems
from ratoon.tasks.chat import pose_chat
from ratoon.tasks.dataset import Dataset, Files

ACTIONS: tuple[Action, ...] = get_args(Action)
"""The one vocabulary of the prompt, the labels and the reward."""

NO_ACTION = "NONE"

RIGHT = 1.0

WRONG = -0.3

QUIET_INSTEAD_OF_STOP = 0.3

UNPARSABLE = -0.5

FORMAT_BONUS = 0.2

_ACTION = re.compile(r"<action>([^<]*)</action>")

DEFAULT_TEXT = """\
RESPOND if the last message is to you, STOP if it tells you to stop, else IGNORE.
Reply as <response><reasoning>To whom</reasoning><action>IGNORE</action></response>.

The chat of {{agentName}} (you):
{{providers}}"""

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")

_PLACEHOLDERS = {"agentName", "providers"}

GENERATED: dict[Split, int] = {"train": 4000, "validation": 48, "test": 240}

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


def read_action(reply: str) -> str:
    """The first ``<action>`` text in upper case, known or not, or ``NONE``."""
    found = _ACTION.search(reply)
    return (found and found[1].strip().upper()) or NO_ACTION


def score_decision(reply: str, label: str) -> Outcome:
    """Score a reply. A word outside the vocabulary is unparsable, and is reported as written."""
    action = read_action(reply)
    if action not in ACTIONS:
        decision = UNPARSABLE
    elif action == label:
        decision = RIGHT
    else:
        decision = QUIET_INSTEAD_OF_STOP if (action, label) == ("IGNORE", "STOP") else WRONG
    inside, closed, _ = reply.partition("<response>")[2].partition("</response>")
    valid = bool(closed) and action in ACTIONS and read_action(inside) == action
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

    def prompt(self, case: Case) -> str:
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


class _Case(BaseModel):
    agent: Annotated[str, Field(min_length=1)]
    channel: Annotated[Channel, BeforeValidator(lambda text: str(text).strip().lower())] = "group"
    lines: Annotated[tuple[tuple[str, str], ...], Field(min_length=1)]
    action: Annotated[Action, BeforeValidator(lambda text: str(text).strip().upper())]
    reason: str = ""


_CASE = TypeAdapter(_Case)


def is_case(record: Record) -> bool:
    return {"lines", "action"} <= record.fields.keys()


def holds_cases(path: Path) -> bool:
    with suppress(DataError):  # which reading the whole file will explain
        return any(map(is_case, read_records(path, limit=10).rows))
    return False


def read_decisions(
    path: Path,
    *,
    columns: Mapping[str, str],
    template: PromptTemplate | None,
    min_score: float | None,
) -> Reading[ChatRow]:
    """Each row as a chat that ends in its decision."""
    if holds_cases(path):
        return read_rows(path, partial(_as_chat, template=template or PromptTemplate()))
    return read_chats(path, min_score=min_score, columns=columns)


def _as_chat(record: Record, template: PromptTemplate) -> ChatRow:
    fields = validate(_CASE, encodable(record.fields))
    case = Case(**dict(fields), kind="", scene=0, phrase="")
    asked = {"role": "user", "content": template.prompt(case)}
    reply = {"role": "assistant", "content": template.reply(case.agent, case.reason, case.action)}
    return ChatRow(Chat((asked, reply)), None, {}, record.origin)


class ShouldRespondTask(Task):
    """Trains on ``files.data`` and tests on ``files.eval_data``; the generator fills the gaps.

    Args:
        files: Cases as the generator makes them, or chats that end in a reply with an ``<action>``.
        template: The prompt of cases. Those of chats are used as they are.
        format_only: Demonstrate random actions, which teach the format and nothing else.
    """

    metric = "balanced accuracy"

    def __init__(
        self,
        files: Files | None = None,
        template: PromptTemplate | None = None,
        *,
        format_only: bool = False,
        min_score: float | None = None,
    ) -> None:
        self._template = template or PromptTemplate()
        self._format_only = format_only
        self._guesses = _even_guesses()
        self._splits: dict[Split, list[Problem]] = {}
        if files:
            read = partial(read_decisions, template=template, min_score=min_score)
            dataset = Dataset(files, read, self._pose_row)
            self._splits = dataset.splits if files.data else {"test": dataset.splits["test"]}
            self.refused = dataset.refused
        brief = not files and template is None
        of_files = {"method": "sft+grpo" if format_only else "sft"}
        self.defaults = MappingProxyType(
            {"max_tokens": 40 if brief else 100, **_SETTINGS}
            | (of_files if "train" in self._splits else _GENERATED_SETTINGS)
        )

    def problems(self, split: Split) -> Sequence[Problem]:
        if split not in self._splits:
            self._guesses = _even_guesses()  # afresh, so that the order of the splits is no matter
            cases = enumerate(generate(split, GENERATED[split]))
            self._splits[split] = [self._pose_case(split, index, case) for index, case in cases]
        return self._splits[split]

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        assert problem.label is not None
        return score_decision((await policy(problem.row["messages"])).text, problem.label)

    def _pose_case(self, split: Split, index: int, case: Case) -> Problem:
        asked = {"role": "user", "content": self._template.prompt(case)}
        shown = self._template.reply(case.agent, case.reason, case.action)
        problem = Problem(
            id=f"{split}-{index}",
            row={"messages": (asked,)},
            demonstration=Chat((asked, {"role": "assistant", "content": shown})),
            label=case.action,
            # A scene's cases share tokens in a batch; a phrasing's cases share errors in a test.
            family=f"scene-{case.scene}" if split == "train" else case.phrase,
        )
        return self._hide_answer(problem, case.agent)

    def _pose_row(self, row: ChatRow) -> Problem:
        last = row.chat.messages[-1]
        label = read_action(last["content"] if last["role"] == "assistant" else "")
        if label not in ACTIONS:
            raise DataError(
                f"the chat must end in a reply whose <action> is one of {', '.join(ACTIONS)}, "
                f"but it is {label}",
                row.origin,
                f"messages[{len(row.chat.messages) - 1}].content",
            )
        return self._hide_answer(replace(pose_chat(row), label=label), "")

    def _hide_answer(self, problem: Problem, agent: str) -> Problem:
        """Where only the format is to be taught, demonstrate a guess."""
        if not self._format_only:
            return problem
        reply = self._template.reply(agent, "Guess", next(self._guesses))
        shown = Chat((*problem.row["messages"], {"role": "assistant", "content": reply}))
        return replace(problem, demonstration=shown)


def _even_guesses() -> Iterator[str]:
    """Random actions, evenly spread, so that a model taught on them favours none."""
    rng = random.Random(0)
    while True:
        yield from rng.sample(ACTIONS, len(ACTIONS))


class ShouldRespondBuilder(RowsBuilder, RatingConfig):
    """The task should-respond."""

    on_rows = True

    prompt_template: Path | None = None
    """For should-respond: a text file with {{agentName}} and {{providers}}."""
    format_only: Annotated[bool, Mark.TRAINING] = False
    """For should-respond: demonstrate random actions, which teach nothing but the format."""

    def build(self, context: BuildContext) -> Task:
        if self.data and not holds_cases(self.data):
            self.refuse("the prompts in --data are used as they are", "prompt_template")
        path = self.prompt_template
        template = PromptTemplate(read_text(path).strip(), str(path)) if path else None
        return ShouldRespondTask(
            self.files(context), template, format_only=self.format_only, min_score=self.min_score
        )

    def reopen(self, saved: SavedProblems, context: BuildContext) -> Task:
        return ShouldRespondTask()

    @staticmethod
    def recognises(item: Record | str) -> bool:
        return read_action(item) in ACTIONS if isinstance(item, str) else is_case(item)
