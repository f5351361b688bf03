"""The values of a call's arguments, which models write as JSON, as Python, or as bare text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

QUOTES = ('<|"|>', '"', "'")
"""The first is Gemma's, within which nothing is escaped."""

_TOKEN = re.compile(
    r"""\s*(?:<\|"\|>(?P<bare>.*?)<\|"\|>|(?P<quoted>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"""|(?P<key>[\w.$-]+)(?=\s*:)|(?P<other>[\w.+-]+|[][{}:,]))""",
    re.DOTALL,
)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def read_literal(text: str, at: int) -> tuple[Any, int]:
    """The value that begins here, and where it ends.

    Raises:
        ValueError: There is none.
    """
    pieces, depth = [], 0
    while token := _TOKEN.match(text, at):
        piece, at = token[token.lastgroup or 0], token.end()
        if token.lastgroup == "quoted":
            inside = re.sub(r'\\.|"', lambda found: _IN_JSON.get(found[0], found[0]), piece[1:-1])
            pieces.append(f'"{inside}"')
        elif token.lastgroup == "other":
            pieces.append(_IN_JSON.get(piece, piece))
            depth += (piece in "[{") - (piece in "]}")
        else:
            pieces.append(json.dumps(piece))
        if depth <= 0:
            return json.loads(" ".join(pieces), strict=False), at
    raise ValueError("the value does not end")


def read_bare(text: str, schema: object, root: Schema) -> Any:
    """A value that was written without quotes. Only its schema tells ``7`` from ``"7"``."""
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    types = [branch.get("type") for branch in branches(schema, root)]
    fits = _TYPES[type(value)] in types or (type(value) is int and "number" in types)
    is_text = isinstance(value, str) or text[end:].strip() or ("string" in types and not fits)
    return text if is_text else value


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """The alternatives of a schema within ``root``, each with at most one type or one value."""
    match schema:
        case {"$ref": str(reference)} if reference.startswith("#/"):
            target: object = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            yield from branches(target, root) if target is not None else [{"$ref": reference}]
        case {"const": value}:
            yield {"const": value, "type": _TYPES.get(type(value))}
        case {"enum": list(values)}:
            yield from branches({"anyOf": [{"const": value} for value in values]}, root)
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
            for option in options:
                yield from branches(option, root)
        case {"type": list(types), **rest}:
            for one in types:
                yield {str(key): value for key, value in rest.items()} | {"type": one}
        case _:
            yield schema if isinstance(schema, Mapping) else {}
