"""How people type: calling someone by name, letter case, punctuation and slips."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

Channel = Literal["direct", "group", "voice"]

_T = TypeVar("_T")

_ADDRESSES: dict[str, float] = {
    "{to}, {text}": 20,
    "{to} {text}": 14,
    "@{to} {text}": 18,
    "{to}: {text}": 2,
    "hey {to}, {text}": 5,
    "hey {to} {text}": 4,
    "hey @{to} {text}": 2,
    "yo {to} {text}": 2,
    "ok {to}, {text}": 3,
    "um {to}, {text}": 1,
    "ok {to} {text}": 2,
    "sorry {to}, {text}": 1,
    "thanks {to}, {text}": 1,
    "quick one {to}: {text}": 1,
    "{text}, {to}": 12,
    "{text} {to}": 12,
    "{text} @{to}": 5,
}
# A name may follow these words without a comma. After others it could be read as an object,
# as in "stop interrupting Ada".
_CLAUSE_END = re.compile(
    r"\b(me|you|us|it|this|that|up|now|please|here|there|today|again|already|quiet|away|"
    r"morning|lot|much|alone|yourself|anymore)\W*$"
)
_SPELLINGS: dict[Callable[[str], str], float] = {str: 68, str.lower: 30, str.upper: 2}


@dataclass(frozen=True)
class Typist:
    """Turns phrases into lines. Its choices never depend on a line's label."""

    rng: random.Random

    def template(self, channel: Channel, text: str, *, addressed: bool, lead: str = "") -> str:
        """Style a phrase as a line that follows ``lead``, leaving `{to}` and `{name}` open."""
        if channel != "voice" and self.chance(0.05):
            text = self._mistype(text)
        if addressed:
            text = self._address(text, channel)
        if lead:
            text = f"{lead}{'.' * lead[-1].isalnum()} {text}"
        return self._style(text, channel)

    def _address(self, text: str, channel: Channel) -> str:
        """Add a place for the name of whoever is called."""
        pattern = self.pick(_ADDRESSES)
        if channel == "voice":
            pattern = pattern.replace("@", "").replace(":", "")
        if "{name}" in text:
            pattern = "{to}, {text}"
        elif pattern.startswith("{text} ") and not _CLAUSE_END.search(text):
            pattern = pattern.replace(" ", ", ")
        return pattern.replace("{text}", text.removesuffix("?")) + "?" * text.endswith("?")

    def _mistype(self, text: str) -> str:
        """Swap two inner letters of one long word."""
        words = text.split()
        long = [i for i, word in enumerate(words) if len(word) > 5 and word.isalpha()]
        if long:
            i = self.rng.choice(long)
            word, at = words[i], self.rng.randrange(2, len(words[i]) - 2)
            words[i] = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
        return " ".join(words)

    def _style(self, text: str, channel: Channel) -> str:
        """Vary case and punctuation, in the same way for every label."""
        if channel == "voice":
            return text.removesuffix("?").replace("@", "")
        style = self.pick({"plain": 40, "careless": 22, "formal": 35, "shouted": 3})
        if style == "careless":
            return text.removesuffix("?").replace("'", "") if "{name}" not in text else text
        if style == "formal":
            text = re.sub(r"\bi\b", "I", text[0].upper() + text[1:])
            return (
                text
                if text.endswith(("?", ".", "!"))
                else text + self.pick({".": 5, "!": 2, "": 3})
            )
        if style == "shouted":
            return re.sub(r"\{\w+\}", lambda slot: slot[0].lower(), text.upper())
        return text

    def fill(self, template: str, to: str, about: str) -> str:
        """Put the names in: as written, in lower case or in upper case."""
        shouted = template.format(to="", name="").isupper()
        spell = str.upper if shouted else self.pick(_SPELLINGS)
        return template.format(to=spell(to), name=spell(about))

    def pick(self, weights: dict[_T, float]) -> _T:
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability
