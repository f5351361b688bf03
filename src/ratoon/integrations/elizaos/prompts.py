"""Reading the room from a runtime's should-respond prompt."""

from collections.abc import Sequence

from ratoon.core.episodes import Message
from ratoon.integrations.elizaos.view import Room


def read_room(messages: Sequence[Message]) -> Room | None:
    return None
