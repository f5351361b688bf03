"""Finding a row's score, reading it on its file's scale, and leaving out rows rated too low."""

import logging
import math
import re
import reprlib
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Message
from ratoon.core.errors import DataError
from ratoon.formats.rows import ChatRow, Parts, is_blank, plain

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SHARE = re.compile(r"([\d.,]+) ?(?:%|(?:/|of|out of) ?([1-9]\d{0,2}))")
_OFF = re.compile(r"0([.,]0+)?|-[\d.,]+|false|no")
_ON_OFF_COLUMNS = ("weight", "train")
_TURN_RATING_KEYS = {"rating", "feedback", "thumbs"}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "up", "thumbsup", "good", "like", "positive", "👍"), 1.0),
    **dict.fromkeys(("pass", "passed", "approved", "accepted", "correct"), 1.0),
    **dict.fromkeys(("fail", "failed", "rejected", "incorrect", "wrong"), 0.0),
    **dict.fromkeys(("false", "no", "down", "thumbsdown", "bad", "dislike", "negative", "👎"), 0.0),
}
_SCALES = (5, 10, 100)
_LIKE_A_SCORE = re.compile(
    r"(.*(score|rating|reward|stars|quality|satisfaction|verdict)|thumbs.*|grade|csat|vote"
    r"|(is|was)?(approved|accepted|liked|(correct|helpful)(ness)?))([(\[].*)?"
)
_LIKE_A_VERDICT = ("label", "status", "result", "outcome")
_BAD = ("bad", "fail", "failed", "rejected", "incorrect", "wrong")


def find_score(parts: Parts, messages: Sequence[Message]) -> tuple[str, float | None]:
    """The name of the field that holds a chat's score, and the score."""
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    for key in parts.keys("score") if replies else ():
        if plain(key) in _ON_OFF_COLUMNS and is_off(parts.fields[key]):
            return key, 0.0
    for key in parts.keys("score"):
        value, name = parts.fields[key], plain(key)
        score = None
        if key == "score":
            read = _to_rating if "score" in parts.named else to_score
            score = read(value, key, decimal_comma=parts.has_decimal_commas(key))
        elif name == "label":
            # If the reply is itself "No" or the like, the label is the answer and not its rating.
            if replies and plain(replies[-1]).rstrip(".") not in _VERDICTS:
                score = _BOOLEANS.get(plain(str(value)))
        elif name not in _ON_OFF_COLUMNS and (replies or name == "score"):
            with suppress(DataError):  # It may be another kind of rating, such as a film's.
                score = _to_rating(value, key, decimal_comma=parts.has_decimal_commas(key))
        if score is not None:
            return key, score
    return ("", None) if "score" in parts.named else _worst_turn(parts.value("messages"))


def _worst_turn(messages: Any) -> tuple[str, float | None]:
    """The key and value of the lowest per-turn rating, which chat apps export."""
    rated: list[tuple[float, str]] = []
    for turn in messages if isinstance(messages, list) else ():
        for key in _TURN_RATING_KEYS & turn.keys():
            with suppress(DataError):
                if (score := _to_rating(turn[key], key, decimal_comma=False)) is not None:
                    rated.append((score, key))
    return min(rated)[::-1] if rated else ("", None)


def is_off(flag: Any) -> bool:
    """Whether a weight or a flag says that something is not to be trained on."""
    return bool(_OFF.fullmatch(str(flag).strip().lower()))


def to_score(value: Any, field: str = "score", *, decimal_comma: bool = False) -> float | None:
    """Give a finite number, or None for an empty value; raise ``DataError`` for all else."""
    text = "" if value is None else _in_ascii(str(value))
    if not text:
        return None
    require_one_reading(text, field, decimal_comma=decimal_comma)
    if _NUMBER.fullmatch(text) and math.isfinite(score := float(text.replace(",", "."))):
        return score
    raise DataError(f"must be a finite number, not {reprlib.repr(value)}", field=field)


def with_decimal_point(value: Any) -> Any:
    """Respell text such as 0,5 for pydantic, and leave all else to it."""
    is_spelled = isinstance(value, str) and _NUMBER.fullmatch(_in_ascii(value))
    return to_score(value, "") if is_spelled else value


def require_one_reading(text: str, field: str, *, decimal_comma: bool) -> None:
    """Refuse an ambiguous number: 1,250 always, and 1.250 if its column has decimal commas."""
    if (found := _THOUSANDS_OR_DECIMALS.fullmatch(text)) and (decimal_comma or found[1] == ","):
        whole, rest = text.split(found[1])
        decimal = f"{whole}.{rest}" if found[1] == "," and not decimal_comma else f"{whole},{rest}0"
        raise DataError(f"{text!r} is ambiguous; write {decimal} or {whole}{rest}", field=field)


def _in_ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).strip().replace("\N{MINUS SIGN}", "-")


def _to_rating(value: Any, field: str, *, decimal_comma: bool) -> float | None:
    """A number, a verdict such as a thumb as 0 or 1, a row of stars, or a share such as 4/5."""
    text = "" if value is None else str(value).strip().lower()
    if plain(text) in _VERDICTS:
        return _VERDICTS[plain(text)]
    if re.fullmatch("[★⭐☆\N{VARIATION SELECTOR-16}]+", text):
        return text.count("★") + text.count("⭐")
    if share := _SHARE.fullmatch(text):
        return (to_score(share[1], field) or 0) / int(share[2] or 100)
    return to_score(re.sub(r" stars?$", "", text), field, decimal_comma=decimal_comma)


def reaching(rows: Sequence[ChatRow], min_score: float, path: Path, named: bool) -> list[ChatRow]:
    """The rows with no score or at least ``min_score``, which below 1 is a fraction of the scale.

    Raises:
        DataError: A scale is unknown, or a column that is not ``named`` may be a score.
    """
    if min_score > 0 and not named:
        _refuse_unread_scores(rows)
    scores = defaultdict(list)
    # A row without an answer may be a spreadsheet's total, which is on no scale.
    for row in list(filter(_has_an_answer, rows)) or rows:
        if row.score is not None:
            scores[row.scored_by].append(row.score)
    tops = dict.fromkeys(scores, 1)
    # A score beside a reward is one that a program computed, as in Ratoon's own dumps.
    if not any(row.scored_by == "score" and "reward" in row.fields for row in rows):
        tops = {
            name: _scale_maximum(name, found, min_score, path) for name, found in scores.items()
        }
    for name, found in scores.items():
        if plain(name) != "score" and min(found) / tops[name] < min_score:
            notice = "%s: %r is read as each answer's score; `--columns score=` turns that off."
            logger.warning(notice, path, name)
    return [r for r in rows if r.score is None or r.score / tops.get(r.scored_by, 1) >= min_score]


def _refuse_unread_scores(rows: Sequence[ChatRow]) -> None:
    """Refuse a row with no score but a column like one, as a bad answer might then be imitated."""
    for row in rows:
        if row.score is not None or not _has_an_answer(row):
            continue
        for field, value, remedy in _possible_scores(row.fields):
            raise DataError(
                f"{reprlib.repr(value)} may mark a bad answer. If it rates answers, {remedy}, "
                "and if nothing does, give --columns score=",
                row.origin,
                field,
            )


def _possible_scores(fields: Mapping[str, object]) -> Iterator[tuple[str, object, str]]:
    """Yield each field that may rate an answer, its value, and advice on using it as the score."""
    for name, value in fields.items():
        if isinstance(value, dict):
            for key, inner in value.items():
                if _may_rate(key, inner):
                    yield f"{name}.{key}", inner, "move it to a column score"
        if _may_rate(name, value):
            yield name, value, f"give --columns {shlex.quote(f'score={name}')}"


def _may_rate(name: str, value: object) -> bool:
    if plain(name) in _LIKE_A_VERDICT:
        return plain(str(value)) in (*_BAD, *("0", "0.0") * (plain(name) == "label"))
    return bool(_LIKE_A_SCORE.fullmatch(plain(name))) and not is_blank(value)


def _has_an_answer(row: ChatRow) -> bool:
    return bool(row.answer) or row.chat.messages[-1]["role"] == "assistant"


def _scale_maximum(name: str, scores: list[float], min_score: float, path: Path) -> int:
    """The top of a column's scale, or 1 where its scores are compared as they are."""
    low, high = min(scores), max(scores)
    if high <= 1 or not 0 < min_score < 1:
        return 1
    is_rating = all(score >= 1 or score in (0, 0.5) for score in scores)
    for top in _SCALES:
        if is_rating and 0.6 * top < high <= top:
            logger.warning(
                "%s: %r is read as a rating out of %d, of which --min-score asks for %g. "
                "To ask for another, give it as --min-score.",
                *(path, name, top, min_score * top),
            )
            return top
    raise DataError(
        f"runs from {low:g} to {high:g}, which is no known scale. Give the lowest good score as "
        "--min-score. One between 0 and 1 is a share, so for that divide the scores by their top",
        str(path),
        name,
    )
