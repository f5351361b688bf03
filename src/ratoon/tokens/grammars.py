"""A grammar that allows one tool call, in a family's own syntax and with fitting arguments."""

import json
import re
from collections.abc import Mapping

from ratoon.tokens.calls import ANY, TAG, CallSyntax
from ratoon.tokens.values import QUOTES, Schema, branches

_ANYTHING = "(?s:.*)"


class CallGrammar:
    """Writes the grammar in the Lark dialect of llguidance.

    Args:
        syntax: That of a family whose calls are not a single JSON object.
        special: The tokens that a grammar must name by their ids.
    """

    def __init__(self, syntax: CallSyntax, special: Mapping[str, int]) -> None:
        self._joints = {parts: joints[0] for parts, joints in syntax.joints.items()}
        self._quote = syntax.quote
        self._special = special
        longest_first = sorted(special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._rules: list[str] = []
        # A value without quotes ends at the tag after it, so that tag is taken as its quote.
        onward = "" if self._quote else self._joints.get(("value", "key"), "")
        self._closer = onward[: tag.end()] if (tag := TAG.search(onward)) else ""

    def text(self, tools: Mapping[str, Schema]) -> str:
        """The grammar of a call of one of these tools, given the schema of each one's arguments.

        Raises:
            ValueError: A schema cannot be kept to in this syntax.
        """
        self._rules = []
        start = " | ".join(self._call(name, schema) for name, schema in tools.items())
        return "\n".join([f"start: {start}", *self._rules])

    def _call(self, name: str, schema: Schema) -> str:
        def joint(before: str, after: str) -> str:
            text = self._joints[before, after].replace(ANY, name)
            return self._fixed(text.removeprefix(self._closer) if before == "value" else text)

        named = f"{joint('start', 'name')} {json.dumps(name)}"
        if ("name", "arguments") in self._joints:
            arguments = self._json(schema, {})
            return f"{named} {joint('name', 'arguments')} {arguments} {joint('arguments', 'end')}"

        shape, *others = branches(schema, schema)
        if others:
            raise ValueError(f"the arguments of {name} must be one object, and not a choice")
        required = shape.get("required", [])
        properties = {**dict.fromkeys(required, True), **shape.get("properties", {})}
        order = dict.fromkeys([*shape.get("properties", {}), *required])
        rest = {before: joint(before, "end") for before in ("name", "value")}
        for key in reversed(order):
            values = " | ".join(
                self._value(one, schema) for one in branches(properties[key], schema)
            )
            pair = self._rule(f"{json.dumps(key)} ({values}) {rest['value']}")
            rest = {
                before: self._rule(
                    f"{joint(before, 'key')} {pair}" + ("" if key in required else f" | {without}")
                )
                for before, without in rest.items()
            }
        return f"{named} {rest['name']}"

    def _value(self, schema: Schema, root: Schema) -> str:
        """A value, with the joint before it and the closer after it."""
        if self._quote in QUOTES[1:] or schema.get("type", "string") != "string":
            lead, closer = self._fixed(self._joints["key", "value"]), self._fixed(self._closer)
            return f"{lead} {self._json(schema, root)} {closer}"
        if "$ref" in schema:
            raise ValueError(f"it has no definition {schema['$ref']}")
        lead = self._fixed(self._joints["key", "value" if self._quote else "string"] + self._quote)
        closer = self._quote or self._closer
        if "const" in schema:
            return f"{lead} {self._fixed(schema['const'], plain=True)} {self._fixed(closer)}"
        text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            start = "" if pattern.startswith("^") else _ANYTHING
            end = "" if pattern.endswith("$") else _ANYTHING
            inside = re.sub(r"\\.|/", lambda c: c[0].rjust(2, "\\"), pattern.removeprefix("^"))
            text = f"({text} & /{start}(?:{inside.removesuffix('$')}){end}/)"
        plain, *more = self._split(closer)
        self._rules.append(f"TEXT{(number := len(self._rules))}: {text} {self._fixed(plain)}")
        string = self._rule(f"TEXT{number}", "" if more else "[lazy]")
        return f"{lead} {string} {self._fixed(''.join(more))}"

    def _json(self, schema: Schema, root: Schema) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        compact = {"x-guidance": {"whitespace_flexible": False}}
        return self._rule(f"%json {json.dumps({**shared, **schema, **compact}, allow_nan=False)}")

    def _fixed(self, text: str, plain: bool = False) -> str:
        return " ".join(
            f"<[{self._special[piece]}]>" if place % 2 else json.dumps(piece, ensure_ascii=False)
            for place, piece in enumerate([text] if plain else self._split(text))
            if piece
        )

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name
