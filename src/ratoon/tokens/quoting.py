"""Keeping a text that spells a control token, such as ``<|im_end|>``, from becoming that token.

A marker is inserted into each such text before the chat template is applied, so the tokenizer finds
only the template's own control tokens. The markers are removed before the rest is encoded.
`transformers` has ``sanitize_control_tokens``, but it skips dict keys, such as a tool's parameters,
and cannot append to tokens that were sampled.
"""

import json
import re
import uuid
from collections.abc import Mapping, Set
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from transformers import PreTrainedTokenizerBase

from ratoon.core.backend import Tokens

_REPLY_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
"""Tags that a model writes itself, and which are therefore not escaped in its replies."""
_TAG = re.compile(r"[<\[].+[>\]]")


class Quoting:
    """Marks the control tokens that data spells, and encodes text that has such marks.

    Args:
        tokenizer: The model's.
        frame: A plain chat as the template writes it. Some models, such as DeepSeek's, begin a
            turn with a token that they do not declare special.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, frame: str) -> None:
        self._tokenizer = tokenizer
        self._mark = str(uuid.uuid4().int)  # no filter of a template changes digits
        framing = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in frame and _TAG.fullmatch(token.content)
        }
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        self._controls = special | (framing - _REPLY_TAGS)
        self._in_prompts = _openings(self._controls)
        self._in_replies = _openings(self._controls - _REPLY_TAGS)

    def quote(self, value: Any, is_reply: bool = False) -> Any:
        """A text, message or tool with a mark in each control token that it spells."""
        if isinstance(value, str):
            openings = self._in_replies if is_reply else self._in_prompts
            return openings.sub(lambda found: found[0] + self._mark, value)
        if isinstance(value, Mapping):
            return {self.quote(k, is_reply): self.quote(v, is_reply) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item, is_reply) for item in value]
        return value

    def encode(self, text: str) -> Tokens:
        if self._mark in text and self._tokenizer.is_fast:
            return tuple(self._unmarking.encode_batch([text], add_special_tokens=False)[0].ids)
        return tuple(
            token
            for piece in text.split(self._mark)
            for token in self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        )

    @cached_property
    def _unmarking(self) -> Any:
        """A copy of the tokenizer that drops the marks once it has found the control tokens."""
        backend = self._tokenizer.backend_tokenizer
        parts = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        for token in parts["added_tokens"]:
            token["normalized"] &= token["content"] not in self._controls
        steps = [{"type": "Replace", "pattern": {"String": self._mark}, "content": ""}]
        steps += filter(None, [parts["normalizer"]])
        parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return backend.from_str(json.dumps(parts))


def _openings(tokens: Set[str]) -> re.Pattern[str]:
    """Finds the first character of each of these, also where they overlap."""
    branches = (
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in alike)})"
        for first, alike in groupby(sorted(tokens), itemgetter(0))
    )
    return re.compile("|".join(branches) or "(?!)")
