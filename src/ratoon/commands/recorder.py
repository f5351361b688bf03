"""Recording what an agent in this process asks and is answered."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import BaseModel

from ratoon.commands.forget import retention
from ratoon.core.errors import DataError
from ratoon.formats.json_text import TOO_DEEP
from ratoon.store.captures import Capture, check_label
from ratoon.store.settings import RecorderConfig
from ratoon.store.store import open_store

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI

Client = TypeVar("Client", "OpenAI", "AsyncOpenAI")


class Recorder:
    """Keeps an agent's calls in the store, as trajectories whose rewards may come later.

    What a method has returned from is committed. Threads and async tasks may share one.

    Args:
        **settings: ``database_url``, the model's ``name`` in the registry, ``window_minutes``,
            and ``retention_days``, after which the calls under that name are deleted.

    Example:
        >>> with ratoon.Recorder() as recorder:
        ...     client = recorder.wrap(openai.OpenAI())
        ...     with recorder.episode(scenario="refund") as episode:
        ...         client.chat.completions.create(model="my-model", messages=messages)
        ...     recorder.reward(1.0, episode=episode)
    """

    def __init__(self, **settings: Any) -> None:
        self._config = config = RecorderConfig.read(settings)
        self._stack = ExitStack()
        self._store = self._stack.enter_context(open_store(config))
        self._stack.enter_context(retention(self._store, config.name, config.retention_days))
        self._labels = ContextVar[dict[str, Any] | None]("episode", default=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def episode(
        self,
        id: str | None = None,
        *,
        scenario: str | None = None,
        user: str | None = None,
        window: str | None = None,
        archetype: str | None = None,
    ) -> Iterator[str]:
        """Make one trajectory of the calls in a block, and yield its id.

        Async tasks that the block starts belong to it. A thread, or another process, joins it
        with a block of the same id and user.

        Args:
            id: By default a new one.
            scenario: Trajectories are compared with those of the same scenario and window.
            user: Whom the agent acts for. By default, the ``user`` of the first call.
            window: By default, the stretch of time in which the first call falls.
            archetype: The agent's role, such as trader.
        """
        id = f"episode-{uuid.uuid4().hex}" if id is None else id
        labels = {"scenario": scenario, "user": user, "window": window, "archetype": archetype}
        labels["episode"] = id
        for name, value in labels.items():
            check_label(name, value)
        token = self._labels.set({name: value for name, value in labels.items() if value})
        try:
            yield id
        finally:
            self._labels.reset(token)

    def record(
        self,
        messages: Iterable[Mapping[str, Any] | BaseModel],
        reply: str | None,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_calls: Iterable[Mapping[str, Any] | BaseModel] | None = None,
    ) -> str:
        """Keep one call of any model, in the OpenAI layout, and return its id.

        The ``reply`` is the answer's text, or ``None`` if it only calls tools.

        Raises:
            DataError: The call is malformed, or longer than a record may be.
        """
        used = _copied("tool_calls", tool_calls)
        if not (isinstance(reply, str) or (reply is None and used)):
            raise DataError(f"must be text, not {type(reply).__name__}", field="reply")
        return self._keep(replace(self._begin(messages, tools), reply=reply or "", tool_calls=used))

    def reward(
        self,
        value: float,
        *,
        call: str | None = None,
        episode: str | None = None,
        user: str | None = None,
    ) -> None:
        """Say how good a trajectory was, by its episode's id or by that of one of its calls.

        An episode whose id several users chose needs its ``user`` too.

        Raises:
            DataError: The value is no finite number.
            StoreError: Nothing has that id, or it has another reward already.
        """
        value = float(value) if isinstance(value, bool) else value
        self._store.captures.reward(value, call=call, episode=episode, user=user)

    def wrap(self, client: Client) -> Client:
        """A copy of an ``openai`` client, sync or async, that records completions and responses.

        Each completion's and chunk's ``id`` is replaced by the recorded call's, since some servers
        repeat ids. A call that cannot be recorded is still answered, with a warning. Failed calls,
        abandoned streams and ``with_streaming_response`` are not recorded.
        """
        from ratoon.integrations.openai_client import recording

        return recording(client, self._begin, self._keep)

    def _begin(self, messages: object, tools: object, user: object = None) -> Capture:
        """An unanswered call, with the labels of the episode that is open here."""
        labels = self._labels.get() or {}
        labels.setdefault("user", user or None)
        labels = labels | {
            "messages": _copied("messages", messages),
            "tools": _copied("tools", tools),
        }
        return Capture(reply="", name=self._config.name, arm=None, **labels)

    def _keep(self, call: Capture) -> str:
        return self._store.captures.add(call, self._config.window_minutes * 60)


def _copied(field: str, items: object) -> list[Any]:
    """As plain JSON, which the agent can no longer change."""

    def plain(value: object) -> object:
        if isinstance(value, BaseModel):  # such as the last reply, as the client returned it
            return value.model_dump(mode="json", exclude_none=True, warnings=False)
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    if not items:
        return []
    if isinstance(items, str | Mapping | BaseModel) or not isinstance(items, Iterable):
        raise DataError(f"must be a list, not {type(items).__name__}", field=field)
    try:
        return list(json.loads(json.dumps(list(items), default=plain)))
    except RecursionError:
        raise DataError(TOO_DEEP, field=field) from None
    except (TypeError, ValueError) as error:
        raise DataError(f"is not JSON: {error}", field=field) from None
