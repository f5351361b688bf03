"""Talking to a model."""

from collections.abc import Callable
from typing import Any

from ratoon.core.backend import Request
from ratoon.core.chats import Message
from ratoon.core.seeds import derive_seed
from ratoon.rollout.policy import check_length
from ratoon.tokens import Exchange
from ratoon.tokens.streaming import TextStream
from ratoon.workflows.settings.layers import overlay, validate
from ratoon.workflows.settings.model import ChatConfig
from ratoon.workflows.setup.model import ModelSetup


class Conversation:
    """A chat with a model, with or without an adapter.

    Args:
        system: The system message.
        **settings: Those of `ChatConfig`.

    Attributes:
        messages: What was said so far.

    Example:
        >>> ratoon.Conversation(adapter="runs/first").say("Hello")
    """

    def __init__(self, system: str | None = None, **settings: Any) -> None:
        self._model = ModelSetup(validate(ChatConfig, overlay(settings)))
        self._backend = self._model.load()
        self._last: Exchange | None = None
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """Send a message and return the reply, which ``on_text`` hears piece by piece."""
        config, renderer = self._model.config, self._model.renderer
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = renderer.prompt(messages, after=self._last)
        check_length(prompt, config.max_length)
        stream = TextStream(renderer, config.stop)

        def show(piece: str) -> None:
            if on_text and piece:
                on_text(piece)

        seed = derive_seed(config.seed, len(messages))
        request = Request(prompt.tokens, seed, follow_up=self._last is not None)
        sampling = self._model.sampling(config.temperature)
        (completion,) = self._backend.sample(
            [request], sampling, on_token=lambda _, token: show(stream.add(token))
        )
        reply = renderer.reply(completion, config.stop)
        show(reply.text[stream.sent :])
        self._last = Exchange(prompt, completion, reply)
        self.messages = [*messages, reply.message]
        return reply.text
