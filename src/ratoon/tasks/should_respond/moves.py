"""The kinds of last line, their labels, and how often each follows each kind of history."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["RESPOND", "IGNORE", "STOP"]
Setting = Literal["chatter", "agent spoke", "agent spoke to others", "person spoke", "direct"]
_Target = Literal["agent", "other"]

# A reason says what the line does, then copies out whom it is for. A small model learns these
# steps one by one far sooner than it learns to match names and decide in a single token.
LABELS: dict[str, tuple[Action, str]] = {
    "addressed": ("RESPOND", "To {agent} (me)"),
    "direct": ("RESPOND", "To {agent} (me)"),
    "thread": ("RESPOND", "Following {agent} (me)"),
    "innocent stop word": ("RESPOND", "To {agent} (me)"),
    "other addressed": ("IGNORE", "To {other}"),
    "other thread": ("IGNORE", "Following {other}"),
    "other told to stop": ("IGNORE", "Stop {other}"),
    "talked about": ("IGNORE", "About {agent}"),
    "ambient": ("IGNORE", "Chat"),
    "ambient stop word": ("IGNORE", "Chat"),
    "stop": ("STOP", "Stop {agent} (me)"),
}


@dataclass(frozen=True)
class Move:
    """One way to write a last line: a phrase list, whom the line calls and whom it is about."""

    kind: str
    phrases: str
    to: _Target | None = None
    about: _Target | None = None


# Weights are percentages. Every shared setting gives each action about the same share, so the
# earlier lines alone do not tell the label.
MOVES: dict[Setting, dict[Move, float]] = {
    "chatter": {
        Move("addressed", "requests", to="agent"): 22,
        Move("addressed", "mentions", to="agent", about="other"): 1,
        Move("innocent stop word", "innocent_requests", to="agent"): 7,
        Move("other addressed", "requests", to="other"): 10,
        Move("other addressed", "innocent_requests", to="other"): 1,
        Move("other addressed", "mentions", to="other", about="agent"): 1,
        Move("other told to stop", "stops", to="other"): 6,
        Move("talked about", "mentions", about="agent"): 13,
        Move("ambient", "mentions", about="other"): 2,
        Move("ambient", "ambient"): 14,
        Move("ambient stop word", "innocent_ambient"): 4,
        Move("stop", "stops", to="agent"): 19,
    },
    "agent spoke": {
        Move("thread", "follow_ups"): 36,
        Move("addressed", "requests", to="agent"): 5,
        Move("innocent stop word", "innocent_requests", to="agent"): 2,
        Move("other addressed", "requests", to="other"): 19,
        Move("other addressed", "follow_ups", to="other"): 6,
        Move("other addressed", "innocent_requests", to="other"): 2,
        Move("other addressed", "mentions", to="other", about="agent"): 4,
        Move("other told to stop", "stops", to="other"): 7,
        Move("stop", "stops"): 12,
        Move("stop", "stops", to="agent"): 7,
    },
    "agent spoke to others": {
        Move("addressed", "requests", to="agent"): 24,
        Move("innocent stop word", "innocent_requests", to="agent"): 3,
        Move("other addressed", "requests", to="other"): 12,
        Move("talked about", "mentions", about="agent"): 5,
        Move("ambient", "ambient"): 22,
        Move("stop", "stops"): 14,
        Move("stop", "stops", to="agent"): 20,
    },
    "person spoke": {
        Move("addressed", "requests", to="agent"): 25,
        Move("innocent stop word", "innocent_requests", to="agent"): 6,
        Move("other thread", "follow_ups"): 22,
        Move("other addressed", "requests", to="other"): 9,
        Move("other told to stop", "stops", to="other"): 7,
        Move("talked about", "mentions", about="agent"): 6,
        Move("ambient", "ambient"): 4,
        Move("stop", "stops", to="agent"): 21,
    },
    "direct": {
        Move("direct", "requests"): 28,
        Move("direct", "follow_ups"): 10,
        Move("direct", "mentions", about="other"): 4,
        Move("direct", "ambient"): 12,
        Move("direct", "innocent_ambient"): 4,
        Move("addressed", "requests", to="agent"): 8,
        Move("innocent stop word", "innocent_requests"): 14,
        Move("stop", "stops"): 16,
        Move("stop", "stops", to="agent"): 4,
    },
}
