"""A model's chat template and tokenizer: messages to tokens, and tokens back to a reply."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, Literal

from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from ratoon.core.backend import Completion, Constraint, Tokens, decoder_of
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
from ratoon.tokens.template import ANSWERED, ASKED, Template

logger = logging.getLogger(__name__)

Must = Literal["", "answer", "call"]
"""What a constraint holds a reply to. Such a reply has no reasoning."""

_PLAIN = Chat((ASKED,))
_UNLIKE = ("A", "7")
"""Two answers whose tokens share only what the template writes before them."""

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
    chat: Chat
    """What it was made from, with the same marks."""
    must: Must = ""
    lead: str = ""
    """The end of the text, where it begins the reply for a constraint."""
    labels: Labels | None = None
    """The constraint, if the reply must be one of some labels."""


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
        self._held: dict[object, Labels] = {}
        self._has_warned_of_stop = False
        self._tokenizer, self._decode = tokenizer, decoder_of(tokenizer)
        self._template_args = dict(template_args or {})
        self._end_tokens, self._own_tokenizer = end_tokens, False
        self.template = tokenizer.chat_template
        for name in self._template_args:
            if name not in str(self.template):
                logger.warning("The chat template has no argument %r, so it has no effect.", name)
        stated = [token for token in (tokenizer.eos_token_id, *end_tokens) if token is not None]
        texts = {self.decode([token]): token for token in stated}
        self._template = Template(tokenizer, self._template_args, [*filter(None, texts)])
        self._ends: dict[str, Any] = {
            end: texts.get(end, tokenizer.convert_tokens_to_ids(end)) for end in self._template.ends
        }
        self.stop_tokens: Tokens = tuple(dict.fromkeys([*self._ends.values(), *stated]))
        self._quoting = Quoting(tokenizer, self._template.render(Chat((ASKED, ANSWERED)), False))
        self._encode = self._quoting.encode
        self._plain = self.prompt([ASKED])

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
    def reasons(self) -> bool:
        """Whether the template has reasoning, and it is on."""
        return self._template.is_reasoning_on()

    @cached_property
    def schemas(self) -> Schemas:
        """Turns JSON schemas into constraints on this model's replies."""
        tokenizer: Any = self._tokenizer  # llguidance refuses the kinds that it cannot read
        try:
            return Schemas(from_tokenizer(tokenizer, eos_token=self.stop_tokens[0]))
        except ValueError as error:
            name = tokenizer.name_or_path
            raise ModelError(f"The tokenizer of {name} cannot follow a schema: {error}") from error

    def constraint(self, schema: Mapping[str, Any], must: Must) -> Constraint:
        """Holds a reply to a JSON schema, after a prompt with the same ``must``.

        A call is written in the model's own syntax. Its schema is ``anyOf`` some objects, each
        with a constant ``name`` and its ``arguments``.
        """
        if must != "call":
            return self.schemas.constraint(schema)
        calls = [option["properties"] for option in schema["anyOf"]]
        tools = {call["name"]["const"]: call["arguments"] for call in calls}
        syntax = self._template.reader.calls
        assert syntax, "a prompt with tools was refused"
        return self.schemas.call(syntax, tools, self._tokenizer.get_added_vocab())

    def held_to(self, labels: Sequence[str], chat: Chat = _PLAIN) -> Labels:
        """A constraint that allows only these labels as the reply to a chat."""
        key = tuple(labels), chat.messages[-1].get("role"), bool(chat.tools)  # how a prompt ends
        if key not in self._held:
            replies = (Reply(text).message for text in (*labels, *_UNLIKE))
            spelled = [self.turn(Chat((*chat.messages, r), chat.tools)).tokens for r in replies]
            shared = takewhile(lambda tokens: len({*tokens}) == 1, zip(*spelled, strict=False))
            lead = tuple(tokens[0] for tokens in shared)
            own = (tokens[len(lead) :] for tokens in spelled)
            self._held[key] = Labels(dict(zip(own, labels, strict=False)), lead)
        return self._held[key]

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        after: Exchange | None = None,
        must: Must = "",
        max_length: float = math.inf,
        labels: Sequence[str] = (),
    ) -> Prompt:
        """Render a conversation for the assistant to go on with, freely or by one of ``labels``.

        If it continues ``after``, the tokens are appended to those that were really sampled,
        because encoding their text again can give others. Where the template rewrites earlier
        turns, as by dropping their reasoning, the model gets the rewritten text.

        Raises:
            TooLongError: It leaves no room for an answer within ``max_length`` tokens.
        """
        chat = self._quoted(messages, tools)
        text = self._template.render(chat)
        lead = self._template.lead(chat, text, must == "call") if must else ""
        lead += self._around_call(must)[0]
        if not self._is_far_beyond(text, max_length):
            tokens = self._continued(text + lead, after) if after else self._encode(text + lead)
            held = self.held_to(labels, Chat(tuple(messages), tuple(tools))) if labels else None
            if held:
                tokens, lead = tokens + held.lead, self.decode(held.lead)
            if len(tokens) < max_length:
                return Prompt(text + lead, tokens, chat, must, lead, held)
        raise TooLongError(
            f"the prompt leaves no room for an answer within {max_length} tokens "
            "(--max-length, or the model's context)"
        )

    def reply(
        self,
        completion: Completion,
        stop: Sequence[str] = (),
        labels: Labels | None = None,
        prompt: Prompt | None = None,
    ) -> Reply:
        """Read a completion without its end token or stop string, or as one of ``labels``.

        Calls are read only if the ``prompt`` that it follows has tools. A reply that a stop string
        ends within its reasoning is cut off.
        """
        tokens, probability = completion.tokens, math.exp(sum(completion.logprobs))
        if labels and (label := labels.read(tokens)):
            return Reply(label, probability=probability)
        prompt = prompt or self._plain
        text = self.decode(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)
        stopped_at = min((text.index(end) for end in stop if end in text), default=None)
        text = text[:stopped_at]
        text += "" if completion.cut_off else self._around_call(prompt.must)[1]
        reply = self.read(text, prompt)
        if prompt.must == "call" and not reply.tool_calls:
            reply = replace(reply, malformed_calls=1)
        is_unanswered = bool(reply.written.strip()) and not (reply.text or reply.tool_calls)
        is_early = stopped_at is not None and is_unanswered
        if is_early and not self._has_warned_of_stop:
            self._has_warned_of_stop = True
            logger.warning(
                "A stop text ended a reply within its reasoning, so it counts as cut off. Use "
                "another stop text, or turn reasoning off with --chat-template-args."
            )
        return replace(reply, cut_off=completion.cut_off or is_early, probability=probability)

    def read(self, text: str, prompt: Prompt, whole: bool = True) -> Reply:
        """Read the text that follows a prompt, or with ``whole`` off what is certain so far."""
        if prompt.must == "answer":
            return Reply(text)
        text = self._template.opening(prompt.text.removesuffix(prompt.lead)) + prompt.lead + text
        return replace(self._template.reader.read(text, prompt.chat.tools, whole), written=text)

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
        try:
            text, end = self._written(prompt, chat.messages[-1])
        except DataError as error:
            raise DataError(error.problem, field=f"messages[{len(chat.messages) - 1}]") from None
        whole, start = self._encode(prompt.text + text), len(prompt.tokens)
        tokens = whole[start:] if whole[:start] == prompt.tokens else self._encode(text)
        return Turn(prompt.tokens, tokens + ((self._ends[end],) if end else self.stop_tokens[:1]))

    def decode(self, tokens: Sequence[int]) -> str:
        """The exact text of these tokens."""
        return self._decode(list(tokens))

    def _is_far_beyond(self, text: str, max_length: float) -> bool:
        """Whether a text is too long, at a cost that grows with the limit and not with the text."""
        starts = range(0, len(text) - _SLICE, _SLICE) if len(text) > 4 * max_length else ()
        counts = accumulate(len(self._encode(text[at : at + _SLICE])) for at in starts)
        return any(count > 2 * max_length for count in counts)  # a cut may add a few tokens

    def _continued(self, text: str, after: Exchange) -> Tokens:
        prompt, kept, reply = after.prompt, after.completion.tokens, after.reply
        is_plain = reply.written in ("", reply.text)
        if is_plain and text.startswith(prompt.text + self._quoting.quote(reply.text, True)):
            rest = text.removeprefix(prompt.text)
            while not rest.startswith(spelled := self._as_history(kept)):
                kept = kept[:-1]  # a stop string or end token that the template does not repeat
            return prompt.tokens + kept + self._encode(rest[len(spelled) :])
        # The template has its own spacing, and its own order of a call's keys.
        if kept[-1] in self.stop_tokens:
            with suppress(DataError):
                stem = prompt.text.removesuffix(prompt.lead)
                if text.startswith(said := stem + self._written(prompt, reply.message)[0]):
                    rest = self._around_call(prompt.must)[1] + text.removeprefix(said)
                    return prompt.tokens + kept[:-1] + self._encode(rest)
        return self._encode(text)

    def _written(self, prompt: Prompt, reply: Message) -> tuple[str, str]:
        messages = (*prompt.chat.messages, self._quoting.quote(reply, True))
        stem = prompt.text.removesuffix(prompt.lead)
        return self._template.write(Chat(messages, prompt.chat.tools), stem)

    def _around_call(self, must: Must) -> tuple[str, str]:
        """The tags of a forced call that is one JSON object. Only the object is sampled."""
        syntax = self._template.reader.calls
        if must == "call" and syntax and ("start", "call") in syntax.joints:
            return syntax.joints["start", "call"][0], syntax.joints["call", "end"][0]
        return "", ""

    def _as_history(self, tokens: Tokens) -> str:
        """Sampled tokens as text in a later prompt: control tokens are escaped, but for the end."""
        end = len(tokens) - any(token in self.stop_tokens for token in tokens[-1:])
        return f"{self._quoting.quote(self.decode(tokens[:end]), True)}{self.decode(tokens[end:])}"

    def _quoted(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Chat:
        quote = self._quoting.quote
        quoted = (quote(message, message.get("role") == "assistant") for message in messages)
        return Chat(tuple(quoted), tuple(quote(list(tools))))


class ReplyStream:
    """Reads a streamed reply, holding back what may begin a stop string, a tag or a tool call.

    Args:
        renderer: The model's.
        prompt: What the reply follows.
        stop: Texts that end the reply, and are no part of it.

    Attributes:
        sent: The text and reasoning given out so far. The rest is known when the reply is whole.
    """

    def __init__(self, renderer: Renderer, prompt: Prompt, stop: Sequence[str] = ()) -> None:
        self.sent = Reply("")
        self._renderer, self._prompt, self._stop = renderer, prompt, stop
        self._text = ""
        """What the tokens say, up to the last one that ended a character."""
        self._latest: list[int] = []
        """The tokens since then, after a few earlier ones, on which their spacing may depend."""
        self._earlier = self._earlier_length = 0

    def add(self, *tokens: int) -> tuple[str, str]:
        """Add tokens, and return the reasoning and the text that are now safe to send, if any."""
        text = self._decoded([token for token in tokens if token not in self._renderer.stop_tokens])
        text = text[: min((_start(text, mark) for mark in self._stop), default=None)]
        sent, now = self.sent, self._renderer.read(text, self._prompt, whole=False)
        reasoning, text = now.reasoning[len(sent.reasoning) :], now.text[len(sent.text) :]
        self.sent = Reply(sent.text + text, reasoning=sent.reasoning + reasoning)
        return reasoning, text

    def _decoded(self, tokens: list[int]) -> str:
        """The whole characters so far, at a cost that does not grow with the reply."""
        self._latest += tokens
        new = self._renderer.decode(self._latest)[self._earlier_length :]
        # The first bytes of a character decode to this.
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):
            return self._text + new.rstrip("\N{REPLACEMENT CHARACTER}")
        self._text += new
        del self._latest[: self._earlier]
        self._earlier = len(self._latest)
        self._earlier_length = len(self._renderer.decode(self._latest))
        return self._text


def _start(text: str, mark: str) -> int:
    """Where ``mark`` begins in ``text``, counting a partial match at the end."""
    if mark in text:
        return text.index(mark)
    place = text.find(mark[0], max(len(text) - len(mark), 0))
    while place >= 0 and not mark.startswith(text[place:]):
        place = text.find(mark[0], place + 1)
    return place if place >= 0 else len(text)
