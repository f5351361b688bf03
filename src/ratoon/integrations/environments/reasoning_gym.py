"""Reasoning Gym's generated questions, each answered in one turn."""

import difflib
import inspect
import logging
import re
from dataclasses import fields
from functools import partial
from typing import Any, Literal

from ratoon.core.errors import ConfigError
from ratoon.core.task import Policy
from ratoon.integrations.environments.builder import Drawn, EnvironmentBuilder

logger = logging.getLogger(__name__)

_RUNS_ANSWER = re.compile(r"\b(eval|parse_expr)\(answer\b")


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

        self._check(arguments)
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

    def _check(self, arguments: dict[str, Any]) -> None:
        from reasoning_gym.factory import DATASETS

        if self.name not in DATASETS:
            near = difflib.get_close_matches(self.name, DATASETS) or sorted(DATASETS)
            raise ConfigError(f"reasoning-gym has no {self.name!r}. It has {', '.join(near)}.")
        if "size" in arguments:
            raise ConfigError("Give the number of problems as --env-problems, and not as size.")
        known = [field.name for field in fields(DATASETS[self.name][1]) if field.name != "size"]
        if unknown := [name for name in arguments if name not in known]:
            raise ConfigError(f"{self.task} takes no {unknown[0]}. It takes {', '.join(known)}.")

    async def _play(self, dataset: Any, entry: dict[str, Any], policy: Policy) -> float:
        from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

        messages = [{"role": "user", "content": entry["question"]}]
        if self.gym_prompt != "none":
            messages.insert(0, {"role": "system", "content": SYSTEM_PROMPTS[self.gym_prompt]})
        reply = await policy(messages)
        return float(dataset.score_answer(extract_answer(reply.text) or reply.text.strip(), entry))
