"""Reading a decision, and holding it against the label."""

import re
from typing import get_args

from ratoon.core.episodes import Outcome
from ratoon.tasks.should_respond.moves import Action

ACTIONS: tuple[Action, ...] = get_args(Action)
"""The one vocabulary of the prompt, the labels and the reward."""

NO_ACTION = "NONE"

RIGHT = 1.0
WRONG = -0.3
QUIET_INSTEAD_OF_STOP = 0.3
UNPARSABLE = -0.5
FORMAT_BONUS = 0.2

_ACTION = re.compile(r"<action>([^<]*)</action>")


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
