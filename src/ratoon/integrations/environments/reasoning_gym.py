"""Reasoning Gym's generated questions, each answered in one turn."""

import difflib
import inspect
import logging
import re
from dataclasses import fields
from datetime import date, time
from functools import partial
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ratoon.core.errors import ConfigError
from ratoon.core.task import Policy
from ratoon.integrations.environments.builder import Drawn, EnvironmentBuilder

logger = logging.getLogger(__name__)

_RUNS_ANSWER = re.compile(r"\b(eval|parse_expr)\(answer\b")
_READ_FROM_TEXT = {bool: "true or false", date: "like 2026-01-31", time: "like 09:05"}
"""The library converts nothing, so the text ``False`` would count as true."""


class ReasoningGymBuilder(EnvironmentBuilder):
    """Environments of reasoning-gym and verifiers."""

    extra = "reasoning-gym"
    score_range = (0, 1)

    gym_prompt: Literal["default", "simple", "direct", "chain_of_draft", "DeepSeekZero", "none"] = (
        "default"
    )
    """For reasoning-gym: which of its system prompts to use. Small models do better with none."""

    def draw(self, arguments: dict[str, Any], generated: int) -> list[Drawn]:
        from reasoning_gym import create_dataset

        arguments = self._checked(arguments)
        dataset = create_dataset(self.name, **{"seed": 0, **arguments}, size=generated)
        if _RUNS_ANSWER.search(inspect.getsource(dataset.score_answer)):
            logger.warning("%s runs the model's answers as Python, with no sandbox.", self.task)
        return [
            Drawn(
                {"question": entry["question"], "answer": str(entry["answer"])},
                entry["question"],
                partial(self._play, dataset, entry),
            )
            for entry in dataset
        ]

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        from reasoning_gym.factory import DATASETS

        if self.name not in DATASETS:
            near = difflib.get_close_matches(self.name, DATASETS) or sorted(DATASETS)
            raise ConfigError(f"reasoning-gym has no {self.name!r}. It has {', '.join(near)}.")
        if "size" in arguments:
            raise ConfigError("Give the number of problems as --env-problems, and not as size.")
        known = {f.name: f.type for f in fields(DATASETS[self.name][1]) if f.name != "size"}
        if unknown := [name for name in arguments if name not in known]:
            raise ConfigError(f"{self.task} takes no {unknown[0]}. It takes {', '.join(known)}.")
        return {name: _converted(name, value, known[name]) for name, value in arguments.items()}

    async def _play(self, dataset: Any, entry: dict[str, Any], policy: Policy) -> float:
        from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

        messages = [{"role": "user", "content": entry["question"]}]
        if self.gym_prompt != "none":
            messages.insert(0, {"role": "system", "content": SYSTEM_PROMPTS[self.gym_prompt]})
        reply = await policy(messages)
        return float(dataset.score_answer(extract_answer(reply.text) or reply.text.strip(), entry))


def _converted(name: str, value: Any, kind: Any) -> Any:
    if kind not in _READ_FROM_TEXT:
        return value
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{name} must be {_READ_FROM_TEXT[kind]}, not {value!r}.") from None
