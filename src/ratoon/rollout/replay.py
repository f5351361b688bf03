"""Recorded conversations as episodes. What is shortened or left out is counted in a warning."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ratoon.core.episodes import Episode, Group, Problem, Recording, Turn
from ratoon.core.errors import DataError
from ratoon.core.progress import Progress, no_progress
from ratoon.tokens import Renderer

logger = logging.getLogger(__name__)


def demonstrate(
    problems: Sequence[Problem],
    renderer: Renderer,
    max_length: int,
    progress: Progress = no_progress,
    *,
    warn: bool = True,
) -> list[Group]:
    """A group of one episode for each problem, which holds all its answers to imitate.

    Raises:
        DataError: Nothing is left, or the chat template refuses a conversation.
    """
    fitter = _Fitter(renderer, max_length)
    return fitter.groups(problems, fitter.to_imitate, progress, warn)


def replay(
    problems: Sequence[Problem],
    renderer: Renderer,
    max_length: int,
    progress: Progress = no_progress,
    *,
    warn: bool = True,
) -> list[Group]:
    """A group for each problem whose recorded episodes differ in reward.

    Raises:
        DataError: Nothing is left, or the chat template refuses a conversation.
    """
    fitter = _Fitter(renderer, max_length)
    return fitter.groups(problems, fitter.to_compare, progress, warn)


@dataclass
class _Fitter:
    """Renders turns within a length, and keeps count of what that loses."""

    renderer: Renderer
    max_length: int
    losses: Counter[str] = field(default_factory=Counter)

    def groups(
        self,
        problems: Sequence[Problem],
        build: Callable[[Problem], Group | None],
        progress: Progress,
        warn: bool,
    ) -> list[Group]:
        groups = []
        for done, problem in enumerate(problems, 1):
            progress("Tokenizing", done, len(problems))
            try:
                if group := build(problem):
                    groups.append(group)
            except DataError as error:
                raise DataError(error.problem, problem.id, error.field) from error
        losses = "; ".join(f"{what}: {count}" for what, count in self.losses.items())
        if not groups:
            raise DataError(f"No usable example is left. Of {len(problems)} problems, {losses}.")
        if losses and warn:
            logger.warning("Of %d problems, %s.", len(problems), losses)
        return groups

    def to_imitate(self, problem: Problem) -> Group | None:
        if chat := problem.demonstration:
            turns = self.renderer.turns(chat)
            if context := sum(turn["role"] == "assistant" for turn in chat.messages) - len(turns):
                self.losses["answers not imitated because they are marked as context"] += context
        elif models := [recording for recording in problem.recordings if recording.imitate]:
            chat = models[0].calls[0].chat
            turns = [turn for recording in models for turn in self._turns(recording)]
        else:
            self.losses["problems left out for having no answer to imitate"] += 1
            return None
        fitted = tuple(self._fit(turns))
        return Group(problem, (Episode(fitted, chat.messages),)) if fitted else None

    def to_compare(self, problem: Problem) -> Group | None:
        episodes = []
        for recording in problem.recordings:
            if recording.outcome.reward is None:
                self.losses["episodes left out for having no score"] += 1
            elif turns := tuple(self._fit(self._turns(recording))):
                messages = recording.calls[-1].chat.messages
                episodes.append(Episode(turns, messages, recording.outcome))
        group = Group(problem, tuple(episodes))
        if not group.pairs():
            self.losses["problems left out for having no two answers with different scores"] += 1
            return None
        return group

    def _turns(self, recording: Recording) -> list[Turn]:
        return [
            replace(self.renderer.turn(call.chat), praise=call.praise, blame=call.blame)
            for call in recording.calls
        ]

    def _fit(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        limit = f"{self.max_length} tokens (--max-length, or the model's context)"
        for turn in turns:
            room = self.max_length - len(turn.prompt)
            if room <= 0:
                self.losses[f"answers left out because their prompt alone fills {limit}"] += 1
            elif len(turn.tokens) > room:
                self.losses[f"answers shortened to fit {limit}"] += 1
                yield replace(turn, tokens=turn.tokens[:room], cut_off=True)
            else:
                yield turn
