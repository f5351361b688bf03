"""The small model's answer to a call, and whether it agrees with the upstream's."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ratoon.continual.takeover.answers import Form, agree
from ratoon.continual.takeover.templates import readable
from ratoon.core.errors import ConfigError, TaskError, describe
from ratoon.formats.chat_completions import Choice, usage
from ratoon.formats.chat_requests import Json
from ratoon.rewards.builder import build_judge
from ratoon.rewards.judge import Judge, JudgeError
from ratoon.serve.settings import AgreementConfig
from ratoon.tasks.user_code import Reference, UserCode, check_arguments
from ratoon.web.responses import ApiError

if TYPE_CHECKING:
    from ratoon.serve.local import LocalModel

MAX_LENGTH = 2048
"""The most tokens in a view and its answer. A longer call goes upstream."""

_RUBRIC = (
    "The last message holds a reference answer to the request before it. Give 1 to a candidate "
    "that could be sent in its place: it has the same facts, decisions and language, in any words. "
    "Give 0 to one that adds, omits or changes anything that matters."
)

Agreement = Callable[[str, str, str], Awaitable[bool]]
"""From a prompt, the local answer and the upstream's, to whether they agree."""


class Attempt(NamedTuple):
    target: str
    choice: Choice
    confidence: float
    usage: Json


@dataclass(frozen=True)
class Student:
    """One version of a kind's small model. Calibrating and serving both go through this."""

    model: "LocalModel"
    form: Form
    max_tokens: int
    agreement: Agreement | None

    async def attempt(self, view: str) -> Attempt | None:
        """``None`` if the view is too long, or the model writes no usable answer."""
        with suppress(ApiError):
            reply = await self.model.likeliest(view, self.max_tokens)
            if not reply.cut_off and (choice := self.form.write(target := reply.text.strip())):
                used = usage(reply.prompt_tokens, reply.completion_tokens)
                return Attempt(target, choice, reply.probability or 0.0, used)
        return None

    async def agrees(self, prompt: str, attempt: Attempt, upstream: Choice) -> bool:
        target = self.form.target(upstream)
        if self.form.sort != "free text":
            return agree(attempt.target, target)
        if not (self.agreement and self.form.write(target)):
            return False
        return await self.agreement(readable(prompt), attempt.target, target)


def load_agreement(config: AgreementConfig) -> Agreement | None:
    """What ``--agreement`` names, checked."""
    if not config.agreement:
        return None
    if config.agreement != "judge":
        reference = Reference.parse(config.agreement, "an --agreement: use judge or file.py:name")
        function: Any = UserCode().load(reference)
        check_arguments(function, config.agreement, ["prompt", "local", "upstream"])
        return partial(_ask_function, function)
    if not (judge := build_judge(config)):
        raise ConfigError("--agreement judge needs --judge-model.")
    return partial(_ask_judge, judge)


async def _ask_function(function: Callable[..., Any], *texts: str) -> bool:
    try:
        verdict = await asyncio.to_thread(function, *texts)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
    except Exception as error:
        raise TaskError(f"--agreement failed: {describe(error)}") from error
    if verdict not in (True, False):
        raise TaskError(f"--agreement must return True or False, not {verdict!r:.60}.")
    return bool(verdict)


async def _ask_judge(judge: Judge, prompt: str, local: str, upstream: str) -> bool:
    """A call that the judge cannot decide counts as a disagreement, which is the safe side."""
    messages = [{"role": "user", "content": text} for text in (prompt, upstream)]
    with suppress(JudgeError):
        return (await judge.score_answers(messages, [local], _RUBRIC)).scores[0] > 0.5
    return False
