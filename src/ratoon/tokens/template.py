"""A chat template as it is: what it can take, and how it writes a reply.

Templates state none of this, so each is given a few sample chats when it is loaded. What it cannot
take, such as a system turn or tools, is then put to it in a form that it can.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from ratoon.core.episodes import Chat, Message, Tool, ToolCall
from ratoon.core.errors import DataError, ModelError
from ratoon.core.messages import END_THINK, THINK, split_reasoning, tagged_calls
from ratoon.core.task import Reply
from ratoon.tokens import tools as tooling
from ratoon.tokens.calls import ANY, NAME, SAMPLES, TAG, CallSyntax, after_space, pattern_of
from ratoon.tokens.reader import Framing, Reader

_QUESTION, _ANSWER, _THOUGHT, _RESULT = "RatoonAsked", "RatoonSaid", "RatoonThought", "RatoonResult"
ASKED = {"role": "user", "content": _QUESTION}
ANSWERED = {"role": "assistant", "content": _ANSWER}
_SYSTEM = (
    {"role": "system", "content": "RatoonFirst"},
    {"role": "system", "content": "RatoonLate"},
)
_JOINT = "\0RatoonJoint"
_RETURNED = {"role": "tool", "content": _RESULT}
_CALLED = Reply("", SAMPLES[0]).message
_AWKWARD = Reply("", (ToolCall(NAME, {"text": "a <b> & c\nd"}),), reasoning=_THOUGHT)
_BARE_TOOL: Tool = {"type": "function", "function": {"name": "RatoonTool"}}
_TOOLS = (tooling.described(_BARE_TOOL),)

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KNOWN_FRAMINGS = (
    Framing(f"{THINK}\n", f"\n{END_THINK}\n\n"),
    Framing("<|channel>thought\n", "\n<channel|>"),
    Framing("[THINK]", "[/THINK]"),
    Framing("<|START_THINKING|>", "<|END_THINKING|>"),
)
"""For templates that name the end of reasoning, but write none in a finished turn."""

_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("none", "high"),
}
"""The arguments of templates that turn reasoning off and on."""

_ALSO_CALLS = {
    "<|channel|>commentary": [
        f'<|channel|>{channel} to=functions.{NAME}0{kind}<|message|>{{"RatoonKey1": 7654321}}'
        for channel in ("commentary", "analysis")
        for kind in ("", f" {ANY}", f" <|constrain|>{ANY}")
    ],
    ">ipython<": [f'<|python_tag|>{{"name": "{NAME}0", "parameters": {{}}}}'],
}
_ALSO_FILLERS = {
    "<|channel|>commentary": [
        "<|channel|>commentary<|message|>",
        f"<|channel|>final <|constrain|>{ANY}<|message|>",
    ]
}
"""What gpt-oss and Llama write although their templates do not, by a text of those templates."""


class Template:
    """Writes chats and replies as text.

    Args:
        tokenizer: The model's, with its template.
        arguments: Those of the template.
        ends: The tokens that the tokenizer and the generation config end a reply with.

    Attributes:
        reader: Reads what the model writes.
        ends: The tokens that end a reply, that of a plain answer first.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any], ends: Sequence[str]
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._source = str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        self._special = _any_of([*(token.content for token in added if token.special), *ends])
        # At first, every message goes to the template as it is.
        self._in_parts = self._as_text = self._describes = self._joins_text = False
        self._takes_system = self._takes_late_system = self._parallel = True
        self._spell: tooling.Speller | None = None
        self._usage = self._unreadable = self._gap = ""
        self._reasoning_key: str | None = _REASONING_KEYS[0]
        self._reasons = self._in_messages = False
        self.reader = Reader(Framing(), None)

        self._learn_turns()
        self._learn_reasoning()
        self._learn_ending(ends)
        self._learn_tools({token.content for token in added})

    def is_reasoning_on(self) -> bool:
        """Whether the template has reasoning, and no argument or default turns it off."""
        prompt = self._try(ASKED)
        if self.opening(prompt):
            return True
        for name in filter(self._source.__contains__, _SWITCHES):
            with suppress(DataError):
                off, on = (self._apply([ASKED], (), True, {name: v}) for v in _SWITCHES[name])
                if prompt == off != on:
                    return False
        return self._reasons and self._without_reasoning(prompt) == prompt

    def render(self, chat: Chat, generation: bool = True) -> str:
        """A chat as text, and with ``generation`` the beginning of the assistant's next turn."""
        messages, tools = list(map(self._with_reasoning, chat.messages)), chat.tools
        if tools and self._unreadable:
            raise DataError(f"cannot be given to this model: {self._unreadable}", field="tools")
        if self._gap:
            messages = [part for message in messages for part in _text_then_calls(message)]
        if spell := self._spell:
            messages = [tooling.with_spelled_calls(message, spell) for message in messages]
        else:
            messages = list(tooling.numbered(messages, self._as_text))
            if not self._parallel and any(len(m.get("tool_calls") or ()) > 1 for m in messages):
                raise DataError("the chat template takes only one tool call in a turn")
        if self._usage == tooling.TAGGED_USAGE:
            messages = list(tooling.with_spelled_results(messages))
        if tools and self._usage:
            messages, tools = tooling.with_listing(messages, tools, self._usage), ()
        if self._describes:
            tools = tuple(map(tooling.described, tools))
        return self._apply(self._with_system(messages), tools, generation).replace(self._gap, "")

    def write(self, chat: Chat, prompt: str) -> tuple[str, str]:
        """What the model must write after ``prompt`` to give a chat's last reply, and its end.

        A template may write a finished turn otherwise than the model does: without its reasoning,
        or after a history that it has rewritten. Such a reply is written apart from its chat.
        """
        reply, framing = self._parted(chat.messages[-1]), self.reader.framing
        reasoning, opening = reply.get("reasoning_content", ""), self.opening(prompt)
        whole = self.render(chat, generation=False)
        text = whole.removeprefix(prompt)
        if not whole.startswith(prompt) or (
            (reasoning or opening)
            and bool(reasoning) != bool(self.reader.read(opening + text).reasoning)
        ):
            text = self._alone(reply | {"reasoning_content": ""})
            is_off = not opening and self._without_reasoning(prompt) != prompt
            if reasoning and is_off:
                raise DataError(
                    "this reply has reasoning, and the chat template turns reasoning off. Turn it "
                    "on with --chat-template-args, as in '{\"enable_thinking\": true}'."
                )
            if reasoning or opening or is_off:
                thought = "" if is_off else framing.before + reasoning.strip() + framing.after
                text = thought.removeprefix(opening) + self._after_no_reasoning(text)
        end = self._end.search(text)
        text = text[: end.start()] if end else text
        if (calls := reply.get("tool_calls")) and self.reader.calls:
            read = self.reader.read(opening + text, chat.tools or _TOOLS).tool_calls
            if len(read) < len(calls):
                raise DataError("the chat template writes this tool call so that it cannot be read")
        return text, end[0] if end else self._call_end if calls else self._answer_end

    def opening(self, prompt: str) -> str:
        """The tag with which a prompt has opened the reasoning, if it has."""
        before = self.reader.framing.before
        return before if prompt.rstrip().endswith(before.strip()) else ""

    def lead(self, chat: Chat, prompt: str, to_call: bool) -> str:
        """What brings a reply without reasoning up to its text, or up to its call."""
        reply = _CALLED if to_call else ANSWERED
        text, _ = self.write(replace(chat, messages=(*chat.messages, reply)), prompt)
        if to_call and (calls := self.reader.calls):
            call = re.search("|".join(map(pattern_of, calls.signals)), text)
            text = text[: call.start() if call else 0]
        else:
            text = text.partition(_ANSWER)[0]
        return text.rstrip(" ")  # which belongs to the next token

    def _parted(self, message: Message) -> Message:
        """A reply with its reasoning under ``reasoning_content``, even if it was in the text."""
        text = message.get("content") or ""
        reasoning = message.get("reasoning_content") or ""
        if self._reasons and not reasoning and END_THINK in text:
            reasoning, text = split_reasoning(text)
        if self._joins_text and reasoning and text and message.get("tool_calls"):
            reasoning, text = f"{reasoning}\n\n{text}", ""
        return message | {"content": text, "reasoning_content": reasoning}

    def _with_reasoning(self, message: Message) -> Message:
        if message.get("role") != "assistant":
            return message
        message, framing = self._parted(message), self.reader.framing
        if not (reasoning := message.pop("reasoning_content")):
            return message
        if self._reasoning_key:
            return message | {self._reasoning_key: reasoning}
        return message | {
            "content": framing.before + reasoning + framing.after + message["content"]
        }

    def _with_system(self, messages: Sequence[Message]) -> list[Message]:
        """Join each system turn that the template would refuse or drop to a turn beside it."""
        kept: list[Message] = []
        is_moved = False
        for message in messages:
            takes = self._takes_late_system if kept else self._takes_system
            follows, is_moved = is_moved, message.get("role") == "system" and not takes
            role, last = message.get("role"), kept[-1].get("role") if kept else None
            if is_moved and last != "system":
                role = "user"
            if (is_moved or follows) and role == last:
                kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n\n{message['content']}"}
            else:
                kept.append(message | {"role": role})
        return kept

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        generation: bool,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=[*tools] or None,
                add_generation_prompt=generation,
                tokenize=False,
                **{**self._arguments, **(arguments or {})},
            )
        except TemplateSyntaxError as error:
            raise ModelError(f"Line {error.lineno} of the chat template: {error}") from None
        except (TemplateError, TypeError) as error:
            raise DataError(f"the chat template refuses this conversation: {error}") from error
        return str(text)

    def _alone(self, reply: Message) -> str:
        """A reply as the template writes it after a single question, less its role's header."""
        tools = _TOOLS if reply.get("tool_calls") and not self._unreadable else ()
        header = self._without_reasoning(self.render(Chat((ASKED,), tools)).split(_QUESTION)[-1])
        text = self.render(Chat((ASKED, reply), tools), generation=False).split(_QUESTION, 1)[-1]
        if not text.startswith(header):
            raise DataError("the chat template does not write this reply after its own prompt")
        return text.removeprefix(header)

    def _without_reasoning(self, prompt: str) -> str:
        """A prompt less the reasoning that it has opened, or closed to turn it off."""
        framing = self.reader.framing
        for tag in [framing.before] if self._in_messages else [framing.after, framing.before]:
            if prompt.rstrip().endswith(tag.strip()):
                prompt = prompt.rstrip().removesuffix(tag.strip())
        return prompt

    def _after_no_reasoning(self, text: str) -> str:
        """A reply less the empty reasoning that it begins with."""
        before, after = map(pattern_of, (self.reader.framing.before, self.reader.framing.after))
        return re.sub(rf"\A\s*({before}\s*({after})?|{after})\s*", "", text)

    def _try(self, *messages: Message, tools: tuple[Tool, ...] = ()) -> str:
        """A sample chat as text, which is empty if the template refuses it."""
        with suppress(DataError):
            return self.render(Chat(messages, tools), messages[-1]["role"] != "assistant")
        return ""

    def _learn_turns(self) -> None:
        if _ANSWER not in self._try(ASKED, ANSWERED):
            self._in_parts = True  # as templates for images take their texts
            if _ANSWER not in self._try(ASKED, ANSWERED):
                self._in_parts = False
                self.render(Chat((ASKED, ANSWERED)), generation=False)  # it may give a reason
                raise ModelError("The chat template does not write the text of a message.")
        first, late = _SYSTEM
        both = self._try(first, ASKED, ANSWERED, late, ASKED)
        self._takes_system = first["content"] in self._try(first, ASKED)
        self._takes_late_system = first["content"] in both and late["content"] in both

    def _learn_reasoning(self) -> None:
        prompt, plain = self._try(ASKED), self._try(ASKED, ANSWERED)
        for key in _REASONING_KEYS:
            self._reasoning_key = key
            written = self._try(ASKED, ANSWERED | {"reasoning_content": _THOUGHT})
            head, _, rest = written.partition(_THOUGHT)
            after = rest.partition(_ANSWER)[0]
            before = head.removeprefix(prompt) if head.startswith(prompt) else ""
            if not before.strip() and (tags := [*TAG.finditer(head)]):
                before = head[tags[-1].start() :]
            if _ANSWER in rest and before.strip() and after.strip():
                # Some families write the reasoning and the text as messages, each with a header.
                header = plain.removeprefix(prompt).partition(_ANSWER)[0]
                between = after.removesuffix(header)
                self._in_messages = bool(header.strip() and between.strip()) and between != after
                if self._in_messages:
                    framing = Framing(before, between, (between, header))
                else:
                    tag = TAG.search(after)
                    framing = Framing(
                        before, after[: after_space(after, tag.end()) if tag else None]
                    )
                break
        else:
            self._reasoning_key = next((k for k in _REASONING_KEYS[:1] if k in self._source), None)
            framing = next((f for f in _KNOWN_FRAMINGS if self._names(f, prompt)), Framing())
        self._reasons = bool(self._reasoning_key) or framing != Framing()
        self.reader = Reader(framing, None)

    def _names(self, framing: Framing, prompt: str) -> bool:
        return framing.after.strip() in self._source or prompt.rstrip().endswith(
            framing.before.strip()
        )

    def _learn_ending(self, ends: Sequence[str]) -> None:
        framing = self.reader.framing
        closing = self._try(ASKED, ANSWERED).partition(_ANSWER)[2]
        between = framing.after if self._in_messages else ""
        self._closing = [end for end in self._special.findall(closing) if end not in between]
        own, self._has_closing = self._closing[:1], bool(closing.strip())
        if not self._has_closing:  # GLM ends a turn by beginning the next
            own = self._next_token(self._try(ASKED, ANSWERED, ASKED).partition(_ANSWER)[2])
        self.ends = tuple(dict.fromkeys([*own, *ends]))
        self._end = _any_of(self.ends)
        self._answer_end = self._call_end = self.ends[0] if self.ends else ""

        spaces = [self._end.split(closing)[0]]
        with suppress(DataError):
            spaces.append(self._after_no_reasoning(self._alone(ANSWERED)).partition(_ANSWER)[0])
        fillers = [*framing.fillers, *filter(TAG.search, spaces), *self._also(_ALSO_FILLERS)]
        if self._in_messages:
            with suppress(DataError):  # text may have another header before a call
                header, found, _ = self._alone(_CALLED | ANSWERED).partition(_ANSWER)
                fillers += [header] if found and header.strip() else []
        padded = spaces[0][:1].isspace() or spaces[-1].isspace()
        framing = replace(framing, fillers=tuple(dict.fromkeys(fillers)), padded=padded)
        self.reader = Reader(framing, None)

    def _learn_tools(self, vocabulary: set[str]) -> None:
        name = _BARE_TOOL["function"]["name"]
        lists = name in self._try(ASKED, tools=_TOOLS)
        self._describes = lists and name not in self._try(ASKED, tools=(_BARE_TOOL,))
        self._as_text = NAME not in self._example(SAMPLES[0])
        if self._learn_calls():
            if not lists:
                self._usage = re.sub(r"Ratoon|(?<=Name)0", "", self._example(SAMPLES[0]))
            self._learn_text_with_calls()
            return
        if lists and "tool_calls" in self._source:
            self._unreadable = "its chat template writes tool calls in a form that cannot be read"
            return
        is_lfm = lists and (tooling.PYTHON_CALLS in vocabulary or "<|tool_list_" in self._source)
        self._spell = tooling.python_calls if is_lfm else tagged_calls
        if not (is_lfm or (lists and "<tool_call>" in self._source)):
            self._usage = tooling.TAGGED_USAGE
        if not self._learn_calls():
            self._unreadable = "its chat template changes the text of a tool call or its result"

    def _learn_text_with_calls(self) -> None:
        """Find a place for text that comes with a call.

        gpt-oss refuses it beside reasoning, which it then joins. Gemma 4 writes it after the result
        and ends the turn, so it gets a message of its own, less the gap between two messages.
        """
        both = _CALLED | ANSWERED
        self._joins_text = not self._try(
            ASKED, both | {"reasoning_content": _THOUGHT}, tools=_TOOLS
        )
        if _ANSWER in self._try(ASKED, both, _RETURNED, tools=_TOOLS).partition(_RESULT)[2]:
            apart = self._try(ASKED, ANSWERED, _CALLED, _RETURNED, tools=_TOOLS)
            head, _, rest = apart.partition(_ANSWER)
            call = self._try(ASKED, _CALLED, _RETURNED, tools=_TOOLS).removeprefix(head)
            self._gap = _JOINT + rest.removesuffix(call) if rest.endswith(call) else ""

    def _learn_calls(self) -> bool:
        """Learn the syntax of calls, and say whether it reads the samples back."""
        if _RESULT not in (answered := self._try(ASKED, _CALLED, _RETURNED, tools=_TOOLS)):
            return False
        examples = {calls: self._example(SAMPLES[calls]) for calls in range(len(SAMPLES))}
        examples = {at: text for at, text in examples.items() if SAMPLES[at][-1].name in text}
        if 0 not in examples:
            return False
        end: list[str] = []
        if not self._has_closing:
            end = self._next_token(answered.partition(examples[0])[2])
        elif not self._end.search(self._alone(_CALLED)):  # as gpt-oss and Gemma end a call
            tokens = self._special.findall(examples[0])
            end = [token for token in tokens if token in self._closing][:1]
            end = end or [token for token in tokens[-1:] if examples[0].endswith(token)]
        texts = [_any_of(end).split(text)[0] for text in examples.values()]
        reader = Reader(self.reader.framing, CallSyntax([*texts, *self._also(_ALSO_CALLS)]))
        for at, text in zip(examples, texts, strict=True):
            if reader.read(text, _TOOLS) != Reply("", SAMPLES[at]):
                return False
        with suppress(DataError):
            if reader.read(self._alone(_AWKWARD.message), _TOOLS).tool_calls != _AWKWARD.tool_calls:
                return False
        self.reader, self._parallel = reader, len(SAMPLES) - 1 in examples
        self.ends = tuple(dict.fromkeys([*self.ends, *end]))
        self._end, self._call_end = _any_of(self.ends), end[0] if end else self._answer_end
        return True

    def _example(self, calls: tuple[ToolCall, ...]) -> str:
        """The text of these calls alone, which is empty if the template refuses them."""
        with suppress(DataError):
            text = self._after_no_reasoning(
                self._end.split(self._alone(Reply("", calls).message))[0]
            )
            fillers = sorted(self.reader.framing.fillers, key=len, reverse=True)
            filler = "|".join([*map(pattern_of, fillers), r"\n"])
            return re.sub(rf"\A({filler})+|({filler})\s*\Z", "", text).rstrip()
        return ""

    def _next_token(self, text: str) -> list[str]:
        return [found[0]] if (found := self._special.match(text)) else []

    def _also(self, table: Mapping[str, Sequence[str]]) -> Iterator[str]:
        return (text for sign, texts in table.items() if sign in self._source for text in texts)


def _text_then_calls(message: Message) -> list[Message]:
    if not (message.get("content") and (calls := message.get("tool_calls"))):
        return [message]
    text = {key: value for key, value in message.items() if key != "tool_calls"}
    text["content"] += _JOINT
    return [text, {"role": "assistant", "content": "", "tool_calls": calls}]


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
