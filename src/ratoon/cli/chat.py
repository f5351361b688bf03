"""The ``chat`` command."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated

import ratoon
from ratoon.cli.running import Json, Settings, Switch, stated
from ratoon.cli.terminal import stderr
from ratoon.workflows.settings.model import ChatConfig


def chat(
    *,
    system: str | None = None,
    lines: Switch = False,
    as_json: Json = False,
    settings: Annotated[ChatConfig | None, Settings] = None,
) -> int:
    """Talk to a model. Piped input is one message.

    Example:
      echo "Hello" | ratoon chat --adapter runs/first

    Args:
        system: The system message.
        lines: Take each line of piped input as a turn of its own.
    """
    conversation = ratoon.Conversation(system, **stated(settings))
    for message in filter(None, map(str.strip, _messages(lines))):
        if as_json:
            conversation.say(message)
        else:
            conversation.say(message, lambda text: print(text, end="", flush=True))
            print()
    if not (sys.stdin.isatty() or any(m["role"] == "user" for m in conversation.messages)):
        stderr.print("The input was empty, so there was nothing to answer.")
    if as_json:
        print(json.dumps({"messages": conversation.messages}))
    return 0


def _messages(by_line: bool) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin if by_line else [sys.stdin.read()]
        return
    stderr.print("Type a message. Ctrl-D ends the chat.")
    try:
        while True:
            yield stderr.input("> ")
    except EOFError:
        stderr.print()
