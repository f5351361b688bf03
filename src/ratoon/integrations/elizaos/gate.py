"""ElizaOS's should-respond call, as a kind of call that `serve` can answer with a small model."""

import logging
import re
from collections.abc import Callable
from hashlib import sha256

from ratoon.core.episodes import ToolCall
from ratoon.core.errors import ModelError
from ratoon.core.task import Reply
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import ChatRequest, Json
from ratoon.formats.json_text import to_json
from ratoon.integrations.elizaos.prompts import Prompt, read_prompt
from ratoon.integrations.elizaos.view import ACTIONS, view

logger = logging.getLogger(__name__)

TOOL = "HANDLE_RESPONSE"

REASON = "Decided by the gate"
_RULES = re.compile(r"^(?:</providers>|rules\[\d+\]:)$", re.MULTILINE)
_CONTEXTS = re.compile(r"(?<=^available_contexts:\n).*", re.MULTILINE)
_EMPTY: Json = {"string": "", "array": [], "object": {}, "boolean": False, "number": 0}


def _xml(agent: str, action: str) -> str:
    action = "IGNORE" if action == "STOP" else action  # Version 1 responds to anything else.
    fields = {"name": re.sub("[<>&]", "", agent), "reasoning": REASON, "action": action}
    tags = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return f"<response>{tags}</response>"


def _toon(agent: str, action: str) -> str:
    speak_up = 100 * (action == "RESPOND")  # Version 2 overrules an action that these contradict.
    fields = {
        "name": to_json(agent) if re.search(r"[^\w ]|^\d", agent) else agent,
        "reasoning": REASON,
        "speak_up": speak_up,
        "hold_back": 100 - speak_up,
        "action": action,
        "primaryContext": "general",
    }
    return "\n".join(f"{name}: {value}" for name, value in fields.items())


STOCK_TEMPLATES: dict[str, Callable[[str, str], str]] = {
    "c8f238d0f0df3359": _xml,  # 1.7.2
    "f40489f476914849": _toon,  # 2.0.0-alpha.537
}
"""The digest of each template whose rules the gate has learned, and the reply that it asks for."""


def template_digest(prompt: Prompt) -> str:
    """Identifies the fixed text: the task on the first line, and all from the rules on."""
    rules = _RULES.search(prompt.after)
    text = prompt.before.lstrip().partition("\n")[0] + prompt.after[rules.start() if rules else 0 :]
    text = re.sub(rf"(?<!\w){re.escape(prompt.room.agent)}(?!\w)", "", _CONTEXTS.sub("", text))
    return sha256("".join(text.split()).encode()).hexdigest()[:16]


class GateKind:
    """A `CallKind`. A template of a character's own has other rules, so it is not of this kind."""

    labels = ACTIONS

    def __init__(self) -> None:
        self._has_warned = False

    def view(self, request: ChatRequest) -> str | None:
        if not (prompt := read_prompt(request.messages)):
            return None
        if (request.tools or request.reply_schema) and _parameters(request) is None:
            return None
        if template_digest(prompt) in STOCK_TEMPLATES:
            return view(prompt.room)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%r has a should-respond template that the gate does not know: its own, or that "
                "of another version of ElizaOS. Such calls are passed on.",
                prompt.room.agent,
            )
        return None

    def write(self, request: ChatRequest, answer: str) -> Choice | None:
        if answer not in ACTIONS:
            raise ModelError(f"The gate answered {answer!r:.50}, which is not an action.")
        if (parameters := _parameters(request)) is not None:
            # That call also carries the reply's text, which only the large model can write.
            return None if answer == "RESPOND" else _quiet_call(parameters, answer)
        prompt = read_prompt(request.messages)
        return prompt and Choice(
            STOCK_TEMPLATES[template_digest(prompt)](prompt.room.agent, answer)
        )


def _parameters(request: ChatRequest) -> Json | None:
    """The schema of each argument of the tool, if it is the only one that is offered."""
    match request.tools:
        case [{"function": {"name": name, "parameters": {"properties": dict(properties)}}}]:
            return properties if name == TOOL and "shouldRespond" in properties else None
    return None


def _quiet_call(parameters: Json, action: str) -> Choice:
    arguments = {
        name: (schema.get("enum") or [_EMPTY.get(str(schema.get("type")))])[0]
        for name, schema in parameters.items()
    }
    return Choice.of(Reply("", (ToolCall(TOOL, arguments | {"shouldRespond": action}),)))
