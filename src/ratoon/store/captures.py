"""Storing served calls and their later rewards, and assembling them into trajectories."""

import logging
import math
import reprlib
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from numbers import Real
from typing import Any, Literal, NamedTuple

import sqlalchemy as sql

from ratoon.core.errors import DataError
from ratoon.core.seeds import fingerprint
from ratoon.formats.json_text import MAX_RECORD_CHARS, TOO_DEEP, parse_json, to_json
from ratoon.formats.logged import to_logged
from ratoon.store import call_index as index
from ratoon.store.database import ConflictError, NotFoundError
from ratoon.store.records import KIND_INFIX, MAX_ID_CHARS, Entry, paged
from ratoon.store.schema import Tables
from ratoon.store.tables import call_index, calls, corrections, episodes

logger = logging.getLogger(__name__)

_IDS_PER_QUERY, _IDS_PER_PAGE = 1000, 200

LATEST_TRAJECTORIES, LATEST_CHARS = 100_000, 300_000_000

Arm = Literal["live", "canary"]

WINDOW_SECONDS = 3600.0

MAX_REWARD = 1e12
"""Far above any real reward, and far below where a sum of squares overflows."""

_LABELS = ("id", "name", "user", "episode", "scenario", "window", "archetype")


def holders(connection: sql.Connection, label: str, user: str | None) -> Sequence[sql.Row[Any]]:
    """Lock and return the episodes with this label: its first two users', and ``user``'s."""
    query = episodes.select().where(episodes.c.episode.in_(_episode_keys(label, user)))
    return connection.execute(query.order_by(episodes.c.id).with_for_update()).all()


def _episode_keys(label: str, user: str | None) -> list[str]:
    """The values of the unique column ``episode`` for a label's first, second and later users.

    Several users may choose the same label. The second key does not depend on the user, so one
    look-up shows whether a label is shared. Padding keeps a key from colliding with any label.
    """
    padded = label.ljust(MAX_ID_CHARS)
    return [label, padded + fingerprint([label]), padded + fingerprint([label, user])]


def _label(key: str | None) -> str | None:
    return key[:MAX_ID_CHARS].rstrip(" ") if key and len(key) > MAX_ID_CHARS else key


def join(connection: sql.Connection, new: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the trajectory id and step of a new call, and create the trajectory if needed."""
    label, user = new["episode"], new["user_id"]
    found = holders(connection, label, user) if label else ()
    row = next((row for row in found if row.user_id == user), None)
    if row and row.reward is None:
        # The margin is for the reward, which is yet to be written into the record.
        if row.size + size < MAX_RECORD_CHARS - 100:
            is_same = all(getattr(row, name) == new[name] for name in ("name", "version", "arm"))
            grown = {"step_count": row.step_count + 1, "size": row.size + size + 1}
            update = episodes.update().where(episodes.c.id == row.id)
            connection.execute(update.values(arm=row.arm if is_same else None, **grown))
            return {"trajectory_id": row.id, "step": row.step_count}
        logger.warning("The episode %r is full, so %s is kept alone.", label, new["id"])
    if row:  # without a user, the arm was drawn per episode, and must count only once
        new = new | {"episode": None, "arm": new["arm"] if user else None}
    elif label:
        taken = {holder.episode for holder in found}  # an earlier holder may have been forgotten
        new = new | {"episode": next(key for key in _episode_keys(label, user) if key not in taken)}
    connection.execute(episodes.insert(), new)
    return {"trajectory_id": new["id"], "step": 0}


def trajectory_text(episode: Mapping[str, Any], steps: Iterable[str]) -> str:
    """The record of a row of ``episodes``, whose steps are JSON already."""
    outline = {
        "trajectoryId": episode["id"],
        "agentId": episode["user_id"],
        "windowId": episode["window_id"],
        "scenarioId": episode["scenario_id"],
        "archetype": episode["archetype"],
        "startTime": episode["start"],
        "totalReward": episode["reward"],
        "metadata": {"episode": _label(episode["episode"])}
        | {name: episode[name] for name in ("name", "version", "arm")},
    }
    return f'{to_json(outline)[:-1]},"steps":[{",".join(steps)}]}}'


def overruled() -> sql.Select[Any]:
    """The ids of the trajectories with a call that is marked bad, corrected or kept for a test."""
    c, later = corrections.c, corrections.alias().c
    is_latest = ~sql.exists().where(later.call_id == c.call_id, later.number > c.number)
    judged = sql.select(c.call_id).where(is_latest, c.is_test | (c.verdict != "good"))
    return sql.select(calls.c.trajectory_id).where(calls.c.id.in_(judged))


def captured_entries(tables: Tables) -> Iterator[Entry]:
    corrected = {row.trajectory_id for row in tables.rows(overruled())}
    for row in tables.rows(episodes.select()):
        yield Entry(
            *(row.id, row.window_id, row.scenario_id, row.archetype, row.start, row.step_count),
            is_training_data=True,
            is_evaluation=False,
            served_by=row.name,
            awaits_reward=row.reward is None,
            is_corrected=row.id in corrected,
        )


def captured_ids(tables: Tables, ids: list[str]) -> set[str]:
    """The subset of ``ids`` that belong to captured trajectories."""
    pages = (ids[start : start + _IDS_PER_QUERY] for start in range(0, len(ids), _IDS_PER_QUERY))
    query = sql.select(episodes.c.id)
    return {row.id for page in pages for row in tables.rows(query.where(episodes.c.id.in_(page)))}


def captured_texts(tables: Tables, ids: Collection[str] | None) -> Iterator[tuple[str, str]]:
    """The id and the record of each captured trajectory with one of these ids, or of all."""
    query = sql.select(episodes, calls.c.step, calls.c.record).join(
        calls, calls.c.trajectory_id == episodes.c.id
    )
    wanted = None if ids is None else captured_ids(tables, list(ids))
    found = paged(tables.database, query, episodes.c.id, wanted)
    for key, group in groupby(found, key=lambda row: row.id):
        rows = sorted(group, key=lambda row: row.step)
        yield key, trajectory_text(rows[0]._asdict(), (row.record for row in rows))


@dataclass(frozen=True, kw_only=True)
class Capture:
    """One answered call. Its messages, tools and tool calls are in the OpenAI layout."""

    messages: Sequence[Mapping[str, Any]]
    reply: str
    tools: Sequence[Mapping[str, Any]] = ()
    tool_calls: Sequence[Mapping[str, Any]] = ()
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    name: str = "default"
    """The model's name in the registry."""
    version: int = 0
    """0 is the base model, or one that the registry does not know."""
    arm: Arm | None = "live"
    """``None`` if no server chose the version. Such a call is left out of a canary's test."""
    user: str | None = None
    episode: str | None = None
    """A user's calls with the same label form one trajectory, with the first call's other
    labels."""
    scenario: str | None = None
    window: str | None = None
    """By default, the stretch of time that the call falls in."""
    archetype: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the logged call, such as ``model``, ``temperature`` or ``finishReason``."""


class Rewarded(NamedTuple):
    """The reward of one trajectory, and who earned it."""

    trajectory_id: str
    arm: Arm | None
    version: int
    user: str | None
    reward: float


class StoredCall(NamedTuple):
    trajectory: str
    time: datetime
    call: dict[str, Any]
    """As it is logged, with ``messages``, ``response`` and the capture's ``extra``."""
    kind: str
    """What the index files it under."""


class Captures:
    """Captured calls and rewards. Both are committed by the time `add` or `reward` returns."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def add(self, capture: Capture, window_seconds: float = WINDOW_SECONDS) -> str:
        """Keep a call, and return its id.

        A call whose episode has its reward already, or is full, is a trajectory of its own.

        Raises:
            DataError: The call is malformed or beyond a limit.
            ConflictError: Another call has its id.
        """
        row, step = _checked(capture, window_seconds)
        call = index.logged_call(step)
        entry = index.entry_of(capture.id, capture.time, call, capture.name, capture.user)

        def write(connection: sql.Connection) -> None:
            stored = connection.scalar(sql.select(calls.c.record).where(calls.c.id == capture.id))
            if stored is None:
                place = join(connection, row, len(step))
                connection.execute(calls.insert(), {"id": capture.id, "record": step} | place)
                index.add(connection, entry)
            elif stored != step:
                raise ConflictError(f"Another call has the id {capture.id!r}.")

        self._tables.write(capture.episode or capture.id, write)
        return capture.id

    def reward(
        self,
        value: float,
        *,
        call: str | None = None,
        episode: str | None = None,
        user: str | None = None,
    ) -> bool:
        """Give a trajectory its one reward, by any of its calls' ids or by its episode.

        ``user`` restricts the search, and is required if several users share the episode's label.

        Returns:
            False if it had this very reward already.

        Raises:
            DataError: The value is no finite number, or not exactly one id is given.
            NotFoundError: Nothing was captured under the id.
            ConflictError: It has another reward, which stays, or the label is several users'.
        """
        value = _checked_reward(value)
        if (call is None) == (episode is None):
            raise DataError("A reward needs either the id of a call or that of an episode.")
        kind, key = ("episode", episode) if call is None else ("call", call)
        check_label(kind, key)
        check_label("user", user)
        of_call = sql.select(calls.c.trajectory_id).where(calls.c.id == key).scalar_subquery()
        query = episodes.select().where(episodes.c.id == of_call).with_for_update()
        named = f"{kind} {key!r}" + (f" of the user {user!r}" if user else "")

        def write(connection: sql.Connection) -> bool:
            rows = holders(connection, episode, user) if episode else connection.execute(query)
            if not (found := [row for row in rows if user in (None, row.user_id)]):
                raise NotFoundError(f"No {named} has been captured.")
            row, *others = found
            if others:
                raise ConflictError(
                    f"Several users have an {named}. Give the user too, or the id of a call."
                )
            if row.reward is None:
                update = episodes.update().where(episodes.c.id == row.id)
                connection.execute(update.values(reward=value, rewarded=datetime.now(UTC)))
                its_calls = call_index.c.id.in_(index.of_trajectories([row.id]))
                connection.execute(call_index.update().where(its_calls).values(reward=value))
            elif row.reward != value:
                raise ConflictError(f"The {named} has the reward {row.reward} already.")
            return row.reward is None

        return self._tables.write(str(key), write)

    def latest(self, name: str, most: int = LATEST_TRAJECTORIES) -> Iterator[StoredCall]:
        """The calls of a server's latest trajectories, with those that its kinds answered.

        It ends early, after `LATEST_CHARS`. Damaged records are left to `Store.read` to report.
        """
        c, size = episodes.c, 0
        is_own = (c.name == name) | c.name.startswith(name + KIND_INFIX, autoescape=True)
        newest = sql.select(c.id).where(is_own).order_by(c.start.desc(), c.id).limit(most)
        ids = [row.id for row in self._tables.rows(newest)]
        query = sql.select(calls, call_index.c.kind).join(call_index, call_index.c.id == calls.c.id)
        for start in range(0, len(ids), _IDS_PER_PAGE):
            page = calls.c.trajectory_id.in_(ids[start : start + _IDS_PER_PAGE])
            for row in self._tables.rows(query.where(page)):
                size += len(row.record)
                with suppress(DataError, LookupError, TypeError, ValueError):
                    step = parse_json(row.record, mend=True)
                    time = datetime.fromisoformat(step["timestamp"])
                    yield StoredCall(row.trajectory_id, time, dict(step["llmCalls"][0]), row.kind)
            if size > LATEST_CHARS:
                return

    def rewards(
        self,
        name: str,
        since: datetime | None = None,
        arrived: datetime | None = None,
        *,
        drawn: bool = True,
    ) -> list[Rewarded]:
        """The rewards of a model's trajectories, in order of arrival.

        Trajectories that began before ``since`` or were rewarded before ``arrived`` are left out.
        With ``drawn``, so are those that were not answered entirely by one arm, live or canary.
        """
        c = episodes.c
        query = sql.select(c.id, c.arm, c.version, c.user_id, c.reward).order_by(c.rewarded, c.id)
        query = query.where(c.name == name, c.reward.is_not(None))
        query = query.where(c.arm.is_not(None)) if drawn else query
        for column, earliest in ((c.start, since), (c.rewarded, arrived)):
            query = query.where(column >= earliest) if earliest else query
        return list(map(Rewarded._make, self._tables.rows(query)))


def check_label(name: str, value: object) -> None:
    """Refuse, with a ``DataError``, what cannot be an id, user, scenario or the like."""
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS):
        raise DataError(f"must be text of 1 to {MAX_ID_CHARS} characters", field=name)


def _checked_reward(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise DataError(f"must be a number, not {reprlib.repr(value)}", field="reward")
    if value < -MAX_REWARD or not value <= MAX_REWARD:
        raise DataError(f"must be finite, and within ±{MAX_REWARD:g}", field="reward")
    return float(value)


def _checked(capture: Capture, window_seconds: float) -> tuple[dict[str, Any], str]:
    """Validate a call by parsing it back, and return its ``episodes`` row and its step's JSON."""
    for name in _LABELS:
        check_label(name, getattr(capture, name))
    if not capture.messages:
        raise DataError("is empty", field="messages")
    call = {
        **capture.extra,
        "callId": capture.id,
        "messages": capture.messages,
        "tools": capture.tools,
        "response": capture.reply,
        "toolCalls": capture.tool_calls,
        "modelVersion": capture.version,
    }
    try:
        step = to_json({"timestamp": capture.time, "llmCalls": [call]})
    except (RecursionError, ValueError):
        raise DataError(TOO_DEEP) from None
    row = {name: getattr(capture, name) for name in ("id", "episode", "name", "version", "arm")} | {
        "user_id": capture.user,
        "window_id": capture.window or _time_window(capture, window_seconds),
        "scenario_id": capture.scenario,
        "archetype": capture.archetype,
        "start": capture.time,
        "reward": None,
    }
    text = trajectory_text(row, [step])
    logged = to_logged(text, parse_json(text, mend=True), "")
    if logged.id != capture.id:
        raise DataError("must be plain text, without space around it", field="id")
    spelled = {name: getattr(logged, name) for name in ("window_id", "scenario_id", "archetype")}
    return row | spelled | {"step_count": 1, "size": len(text)}, step


def _time_window(capture: Capture, seconds: float) -> str:
    start = datetime.fromtimestamp(math.floor(capture.time.timestamp() / seconds) * seconds, UTC)
    return f"{capture.name}/{start.replace(tzinfo=None).isoformat()}Z"
