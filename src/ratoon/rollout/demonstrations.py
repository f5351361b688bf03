"""Recorded conversations as episodes."""

import logging
from collections.abc import Sequence

from ratoon.core.episodes import Episode, Group, Problem, Turn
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
    """A group of one episode for each problem with a demonstration that fits.

    What is shortened or left out is counted in a warning.

    Raises:
        DataError: Nothing is left, or the chat template refuses a conversation.
    """
    groups = []
    unanswered = skipped = shortened = 0
    for done, problem in enumerate(problems, 1):
        progress("Tokenizing", done, len(problems))
        if problem.demonstration is None:
            unanswered += 1
            continue
        try:
            whole = renderer.turns(problem.demonstration)
        except DataError as error:
            raise DataError(error.problem, problem.id, error.field) from error
        turns = tuple(
            Turn(turn.prompt, turn.tokens[:room], cut_off=len(turn.tokens) > room)
            for turn in whole
            if (room := max_length - len(turn.prompt)) > 0
        )
        skipped += len(whole) - len(turns)
        shortened += sum(turn.cut_off for turn in turns)
        if turns:
            groups.append(Group(problem, (Episode(turns, problem.demonstration.messages),)))

    limit = f"{max_length} tokens (--max-length, or the model's context)"
    counts = {
        "problems left out for having no answer to imitate": unanswered,
        f"answers left out because their prompt alone fills {limit}": skipped,
        f"answers shortened to fit {limit}": shortened,
    }
    losses = "; ".join(f"{what}: {count}" for what, count in counts.items() if count)
    if not groups:
        raise DataError(f"No usable example is left. Of {len(problems)} problems, {losses}.")
    if losses and warn:
        logger.warning("Of %d problems, %s.", len(problems), losses)
    return groups
