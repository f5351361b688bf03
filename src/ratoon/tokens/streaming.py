"""A reply's text, piece by piece as its tokens arrive."""

from collections.abc import Sequence

from ratoon.tokens.renderer import Renderer
from ratoon.tokens.tools import CALL_START


class TextStream:
    """Gives out only text that no later token can take back.

    Args:
        renderer: The model's.
        stop: Texts that end the reply, and are no part of it.
        calls: Whether tool calls will be cut from the text, with the space before them.

    Attributes:
        sent: How many characters it has given out. The rest is known when the reply is whole.
    """

    def __init__(self, renderer: Renderer, stop: Sequence[str] = (), calls: bool = False) -> None:
        self.sent = 0
        self._renderer = renderer
        self._marks = (*stop, CALL_START) if calls else stop
        self._calls = calls
        self._tokens: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token settles, which may be none."""
        if token not in self._renderer.stop_tokens:
            self._tokens.append(token)
        # The first bytes of a character decode to this.
        text = self._renderer.decode(tuple(self._tokens)).rstrip("\N{REPLACEMENT CHARACTER}")
        text = text[: min((_start(text, mark) for mark in self._marks), default=None)]
        piece = (text.rstrip() if self._calls else text)[self.sent :]
        self.sent += len(piece)
        return piece


def _start(text: str, mark: str) -> int:
    """Where a mark begins or, for all that can be told yet, may begin."""
    if mark in text:
        return text.index(mark)
    places = range(max(len(text) - len(mark), 0), len(text) + 1)
    return next(place for place in places if mark.startswith(text[place:]))
