"""A model's chat template and tokenizer: messages to tokens, and tokens back to a reply."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from ratoon.core.backend import Completion, Tokens
from ratoon.core.episodes import Chat, Message, Tool, Turn, is_imitated
from ratoon.core.errors import DataError, ModelError
from ratoon.core.task import Reply
from ratoon.tokens.constraints import Labels, Schemas
from ratoon.tokens.files import (
    Rendering,
    end_tokens_of,
    load_tokenizer,
    read_rendering,
    with_arguments,
    write_rendering,
)
from ratoon.tokens.quoting import Quoting
from ratoon.tokens.tools import CALL_START, parse_tool_calls, spell_out_tools

logger = logging.getLogger(__name__)

_MARK = "RatoonMark"
_ASKED = {"role": "user", "content": "?"}
_ANSWERED = {"role": "assistant", "content": _MARK}

_SLICE = 16_384
"""A very long prompt is tokenized this many characters at a time, to reject it early."""


class TooLongError(DataError):
    """A prompt fills the context."""


@dataclass(frozen=True)
class Prompt:
    """A conversation up to where the assistant speaks."""

    text: str
    """With the marks of `Quoting`, if a message spells a control token."""
    tokens: Tokens


@dataclass(frozen=True)
class Exchange:
    """A prompt, and what was sampled after it."""

    prompt: Prompt
    completion: Completion
    reply: Reply


class Renderer:
    """Turns conversations into the tokens that one model reads and writes.

    Attributes:
        template: The chat template, or several by name.
        stop_tokens: The tokens that end a reply.
        labels: A classifier's labels, which are saved with its weights.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_args: Mapping[str, Any] | None = None,
        end_tokens: Tokens = (),
        labels: Sequence[str] = (),
    ) -> None:
        if not tokenizer.chat_template:
            raise ModelError(
                f"{tokenizer.name_or_path} has no chat template. Use a model made for chat, "
                "or give a Jinja file with --chat-template."
            )
        self.labels = tuple(labels)
        self._held: dict[tuple[str, ...], Labels] = {}
        self._tokenizer = tokenizer
        self._template_args = dict(template_args or {})
        self._end_tokens, self._own_tokenizer = end_tokens, False
        self.template = tokenizer.chat_template
        template = str(self.template)
        self._knows_tools = "tool_calls" in template
        self._knows_reasoning = "reasoning_content" in template
        for name in self._template_args:
            if name not in template:
                logger.warning("The chat template has no argument %r, so it has no effect.", name)
        self._quoting = Quoting(tokenizer, self._apply([_ASKED, _ANSWERED]))
        self._encode = self._quoting.encode
        self.stop_tokens = tuple(dict.fromkeys([*self._find_stop_tokens(), *end_tokens]))

    @classmethod
    def load(
        cls,
        model: str,
        *,
        adapter: Path | None = None,
        template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> "Renderer":
        """Load a model's renderer, with the template and arguments saved in training, if any."""
        trained = read_rendering(adapter or Path(model))
        tokenizer = load_tokenizer(model, adapter if trained.own_tokenizer else None)
        tokenizer.chat_template = template or trained.template or tokenizer.chat_template
        arguments = {**trained.template_args, **(template_args or {})}
        ends = trained.end_tokens or end_tokens_of(model)
        renderer = cls(tokenizer, arguments, ends, trained.labels)
        renderer._own_tokenizer = trained.own_tokenizer
        return renderer

    def save(self, folder: Path) -> None:
        """Write the tokenizer, the template and its arguments beside trained weights."""
        self.portable_tokenizer().save_pretrained(folder)
        rendering = Rendering(
            template=self.template,
            template_args=self._template_args,
            labels=self.labels,
            end_tokens=self._end_tokens,
            own_tokenizer=self._own_tokenizer,
        )
        write_rendering(folder, rendering)

    def portable_tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer with the template's arguments written into it, for other programs."""
        return with_arguments(self._tokenizer, self._template_args)

    @cached_property
    def schemas(self) -> Schemas:
        """Turns JSON schemas into constraints on this model's replies."""
        tokenizer: Any = self._tokenizer  # llguidance refuses the kinds that it cannot read
        try:
            return Schemas(from_tokenizer(tokenizer, eos_token=self.stop_tokens[0]))
        except ValueError as error:
            name = tokenizer.name_or_path
            raise ModelError(f"The tokenizer of {name} cannot follow a schema: {error}") from error

    def held_to(self, labels: Sequence[str]) -> Labels:
        """A constraint that allows only these labels as the reply."""
        if (key := tuple(labels)) not in self._held:
            chats = (Chat((_ASKED, {"role": "assistant", "content": label})) for label in key)
            spellings = (self.turn(chat).tokens for chat in chats)
            self._held[key] = Labels(dict(zip(spellings, key, strict=True)))
        return self._held[key]

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        after: Exchange | None = None,
        opening: str = "",
        max_length: float = math.inf,
    ) -> Prompt:
        """Render a conversation for the assistant to go on with, after the reply's ``opening``.

        If it continues ``after``, the tokens are appended to those that were really sampled,
        because encoding their text again can give others. Where the template rewrites earlier
        turns, as by dropping their reasoning, the model gets the rewritten text.

        Raises:
            TooLongError: It leaves no room for an answer within ``max_length`` tokens.
        """
        text = self._render(messages, tools, generation=True) + opening
        if not self._is_far_beyond(text, max_length):
            tokens = self._continued(text, after) if after else self._encode(text)
            if len(tokens) < max_length:
                return Prompt(text, tokens)
        raise TooLongError(
            f"the prompt leaves no room for an answer within {max_length} tokens "
            "(--max-length, or the model's context)"
        )

    def reply(
        self, completion: Completion, stop: Sequence[str] = (), labels: Labels | None = None
    ) -> Reply:
        """Decode a completion without its end token or stop string, or as one of ``labels``."""
        tokens, probability = completion.tokens, math.exp(sum(completion.logprobs))
        if labels and (label := labels.read(tokens)):
            return Reply(label, probability=probability)
        text = self.decode(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)
        text = text[: min((text.index(end) for end in stop if end in text), default=None)]
        return Reply(text, parse_tool_calls(text), completion.cut_off, probability=probability)

    def turns(self, chat: Chat) -> list[Turn]:
        """Each turn of a chat that is imitated, in the context that the model would have had."""
        return [
            self.turn(Chat(chat.messages[:end], chat.tools))
            for end, message in enumerate(chat.messages, 1)
            if is_imitated(message)
        ]

    def turn(self, chat: Chat) -> Turn:
        """The reply that a chat ends in, with its end token and no role header."""
        prompt = self.prompt(chat.messages[:-1], chat.tools)
        text = self._render(chat.messages, chat.tools, generation=False)
        if not text.startswith(prompt.text):
            raise DataError(
                "the chat template does not write this reply after the prompt that it would "
                "give for it. If the reply has reasoning, check --chat-template-args.",
                field=f"messages[{len(chat.messages) - 1}]",
            )
        whole, start = self._encode(text), len(prompt.tokens)
        aligned = whole[:start] == prompt.tokens
        tokens = whole[start:] if aligned else self._encode(text.removeprefix(prompt.text))
        ends = [at + 1 for at, token in enumerate(tokens) if token in self.stop_tokens]
        return Turn(prompt.tokens, tokens[: ends[-1]] if ends else tokens + self.stop_tokens[:1])

    def decode(self, tokens: Sequence[int]) -> str:
        """The exact text of these tokens."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _is_far_beyond(self, text: str, max_length: float) -> bool:
        """Whether a text is too long, at a cost that grows with the limit and not with the text."""
        starts = range(0, len(text) - _SLICE, _SLICE) if len(text) > 4 * max_length else ()
        counts = accumulate(len(self._encode(text[at : at + _SLICE])) for at in starts)
        return any(count > 2 * max_length for count in counts)  # a cut may add a few tokens

    def _continued(self, text: str, after: Exchange) -> Tokens:
        if not text.startswith(after.prompt.text + self._quoting.quote(after.reply.text, True)):
            return self._encode(text)
        rest, kept = text.removeprefix(after.prompt.text), after.completion.tokens
        while not rest.startswith(spelled := self._as_history(kept)):
            kept = kept[:-1]  # a stop string or end token that the template does not repeat
        return after.prompt.tokens + kept + self._encode(rest[len(spelled) :])

    def _as_history(self, tokens: Tokens) -> str:
        """Sampled tokens as text in a later prompt: control tokens are escaped, but for the end."""
        end = len(tokens) - any(token in self.stop_tokens for token in tokens[-1:])
        return f"{self._quoting.quote(self.decode(tokens[:end]), True)}{self.decode(tokens[end:])}"

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], generation: bool) -> str:
        quote = self._quoting.quote
        quoted = [quote(message, message.get("role") == "assistant") for message in messages]
        return self._apply(quoted, quote(list(tools)), generation)

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), generation: bool = False
    ) -> str:
        if not self._knows_tools:
            messages, tools = spell_out_tools(messages, tools), ()
        if not self._knows_reasoning:
            messages = [_spell_out_reasoning(message) for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=[*tools] or None,
                add_generation_prompt=generation,
                tokenize=False,
                **self._template_args,
            )
        except TemplateSyntaxError as error:
            raise ModelError(f"Line {error.lineno} of the chat template: {error}") from None
        except (TemplateError, TypeError) as error:
            raise DataError(f"the chat template refuses this conversation: {error}") from error
        return str(text)

    def _find_stop_tokens(self) -> Tokens:
        """The special token that the template closes a reply with, and the tokenizer's own."""
        closing = self._encode(self._apply([_ASKED, _ANSWERED]).partition(_MARK)[2])
        added = self._tokenizer.added_tokens_decoder
        stops = [token for token in closing if token in added and added[token].special][:1]
        if self._tokenizer.eos_token_id is not None:
            stops.append(self._tokenizer.eos_token_id)
        return tuple(stops)


def _spell_out_reasoning(message: Message) -> Message:
    """Keep recorded reasoning that the template would drop unseen."""
    if reasoning := message.get("reasoning_content"):
        return message | {"content": f"<think>{reasoning}</think>{message['content']}"}
    return message


class TextStream:
    """Decodes a streamed reply, holding back text that may begin a stop string or a tool call.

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
        """Add a token, and return the text that is now safe to send, which may be empty."""
        if token not in self._renderer.stop_tokens:
            self._tokens.append(token)
        # The first bytes of a character decode to this.
        text = self._renderer.decode(tuple(self._tokens)).rstrip("\N{REPLACEMENT CHARACTER}")
        text = text[: min((_start(text, mark) for mark in self._marks), default=None)]
        piece = (text.rstrip() if self._calls else text)[self.sent :]
        self.sent += len(piece)
        return piece


def _start(text: str, mark: str) -> int:
    """Where ``mark`` begins in ``text``, counting a partial match at the end."""
    if mark in text:
        return text.index(mark)
    places = range(max(len(text) - len(mark), 0), len(text) + 1)
    return next(place for place in places if mark.startswith(text[place:]))
