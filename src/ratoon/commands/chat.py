"""Talking to a model."""

from collections.abc import Callable
from typing import Any

from ratoon.backends.model import ModelSetup
from ratoon.commands.settings import ChatConfig
from ratoon.core.backend import Request
from ratoon.core.episodes import Message
from ratoon.core.errors import ConfigError
from ratoon.core.seeds import derive_seed
from ratoon.tokens.constraints import to_classify
from ratoon.tokens.renderer import Exchange, ReplyStream


class Conversation:
    """A chat with a model, with or without an adapter.

    Args:
        system: The system message.
        **settings: Those of `ChatConfig`.

    Attributes:
        messages: What was said so far.
        probability: That of the last answer, if the model is a classifier. It then reads each
            message alone, and answers with one of its labels.

    Example:
        >>> ratoon.Conversation(adapter="runs/first").say("Hello")
    """

    def __init__(self, system: str | None = None, **settings: Any) -> None:
        self._model = ModelSetup(ChatConfig.read(settings))
        if system and self._model.renderer.labels:
            raise ConfigError("--system does not apply here: a classifier reads only the text.")
        self._backend = self._model.load()
        self.probability: float | None = None
        self._last: Exchange | None = None
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def say(
        self,
        text: str,
        on_text: Callable[[str], None] | None = None,
        on_reasoning: Callable[[str], None] | None = None,
    ) -> str:
        """Send a message and return the answer. The callbacks get the reply piece by piece."""
        config, renderer = self._model.config, self._model.renderer
        messages = [*self.messages, {"role": "user", "content": text}]
        last = None if renderer.labels else self._last
        asked = to_classify(messages) if renderer.labels else messages
        prompt = renderer.prompt(asked, (), last, "", config.max_length, renderer.labels)
        labels = prompt.labels
        stream = ReplyStream(renderer, prompt, config.stop)
        is_reasoning = False

        def show(reasoning: str, answer: str) -> None:
            nonlocal is_reasoning
            if on_reasoning and (reasoning or (is_reasoning and answer)):
                on_reasoning(reasoning + "\n" * bool(answer))
                is_reasoning = not answer
            if on_text and answer:
                on_text(answer)

        seed = derive_seed(config.seed, len(messages))
        request = Request(prompt.tokens, seed, labels, follow_up=last is not None)
        sampling = self._model.sampling(config.temperature)
        (completion,) = self._backend.sample(
            [request], sampling, on_token=None if labels else lambda _, t: show(*stream.add(t))
        )
        reply = renderer.reply(completion, config.stop, labels, prompt)
        show(reply.reasoning[len(stream.sent.reasoning) :], reply.text[len(stream.sent.text) :])
        self._last = Exchange(prompt, completion, reply)
        self.probability = reply.probability if labels else None
        self.messages = [*messages, reply.message]
        return reply.text
