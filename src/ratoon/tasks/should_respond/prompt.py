"""A case as a prompt, and a decision as a reply."""

import re
from dataclasses import dataclass

from ratoon.core.errors import DataError
from ratoon.tasks.should_respond.generator import Case
from ratoon.tasks.should_respond.reward import ACTIONS

DEFAULT_TEXT = """\
RESPOND if the last message is to you, STOP if it tells you to stop, else IGNORE.
Reply as <response><reasoning>To whom</reasoning><action>IGNORE</action></response>.

The chat of {{agentName}} (you):
{{providers}}"""

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_PLACEHOLDERS = {"agentName", "providers"}


@dataclass(frozen=True)
class PromptTemplate:
    """Text with ElizaOS's placeholders, ``{{agentName}}`` and ``{{providers}}``.

    The default puts its fixed text first, where every prompt of a batch can share it.
    """

    text: str = DEFAULT_TEXT
    origin: str = "the prompt template"

    def __post_init__(self) -> None:
        if (found := set(_PLACEHOLDER.findall(self.text))) != _PLACEHOLDERS:
            raise DataError(
                "the placeholders must be {{agentName}} and {{providers}}, but are: "
                + (", ".join(sorted(found)) or "none"),
                self.origin,
            )
        if missing := [word for word in (*ACTIONS, "<action>") if word not in self.text]:
            raise DataError(
                f"it never mentions {', '.join(missing)}, yet replies are scored on "
                f"an <action> of {', '.join(ACTIONS)}",
                self.origin,
            )

    def prompt(self, case: Case) -> str:
        """The user message that asks about a case."""
        lines = [f"{speaker}: {text}" for speaker, text in case.lines]
        providers = "\n".join([f"Channel: {case.channel}", "[RECENT_MESSAGES]", *lines])
        values = {"agentName": case.agent, "providers": providers}
        return _PLACEHOLDER.sub(lambda found: values[found[1]], self.text)

    def reply(self, agent: str, reasoning: str, action: str) -> str:
        """A reply with those elements that the template asks for."""
        elements = {"name": agent, "reasoning": reasoning, "action": action}
        asked = [
            f"<{tag}>{text}</{tag}>" for tag, text in elements.items() if f"<{tag}>" in self.text
        ]
        return f"<response>{''.join(asked)}</response>"
