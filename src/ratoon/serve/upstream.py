"""Passing calls on to another OpenAI-compatible endpoint."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass

import httpx

from ratoon.core.errors import DataError, ServiceError
from ratoon.core.servers import quote, read_address
from ratoon.formats.chat_completions import Choice, read_choices
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import MAX_RECORD_CHARS, parse_json, to_json
from ratoon.formats.openai_responses import ENDINGS, read_response
from ratoon.serve.calls import LABELS
from ratoon.web.responses import ApiError

KEY_VARIABLE = "RATOON_UPSTREAM_KEY"
CONNECT_SECONDS = 10
MAX_STREAM_BYTES = 100_000_000

# Idle connections are dropped well before a server would, so that no request meets a closing one.
_CONNECTIONS = httpx.Limits(max_connections=None, keepalive_expiry=2)
_CLIENTS_FAULTS = (400, 404, 413, 422, 429)
_NO_ROUTE = (404, 405, 501)


class NotThereError(ApiError):
    """The upstream lacks the route, or something that the request names."""


class Upstream:
    """An endpoint. It gets its own key, and none of a client's headers."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._key = key
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._client = httpx.AsyncClient(
            base_url=read_address(url, "--upstream", "http://localhost:8080/v1", KEY_VARIABLE).url,
            headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
            limits=_CONNECTIONS,
            trust_env=False,
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def ask(self, path: str, body: Json | None = None) -> Json:
        """GET a path, or POST a body to it."""
        async with self._request(path, body) as response:
            return self._parse(await _whole(response))

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """POST a body, and read the server-sent events that answer it."""
        async with self._request(path, body) as response:
            line = bytearray()
            async for content in _bounded(response, MAX_STREAM_BYTES):
                for part in content.splitlines(keepends=True):
                    line += part
                    if part.endswith((b"\n", b"\r")):
                        field, _, data = bytes(line).strip().partition(b":")
                        line.clear()
                        if field == b"data" and data.strip() not in (b"", b"[DONE]"):
                            yield self._parse(data)

    @asynccontextmanager
    async def _request(self, path: str, body: Json | None) -> AsyncIterator[httpx.Response]:
        method, content = ("GET", None) if body is None else ("POST", to_json(body))
        try:
            async with self._client.stream(method, path, content=content) as response:
                if response.status_code != httpx.codes.OK:
                    raise self._refusal(response, await _whole(response))
                yield response
        except httpx.TimeoutException:
            raise ApiError(504, "The upstream did not answer in time.") from None
        except httpx.RequestError as error:
            raise ServiceError(f"The upstream does not answer: {self._quote(error)}") from None

    def _parse(self, content: bytes) -> Json:
        match _object(content):
            case None:
                raise ServiceError("The upstream sent something other than a JSON object.")
            case {"error": error} if error:
                raise ServiceError(f"The upstream failed: {self._quote(error)}")
            case body:
                return body

    def _refusal(self, response: httpx.Response, content: bytes) -> Exception:
        status, error = response.status_code, (_object(content) or {}).get("error")
        if not isinstance(error, dict):
            error = {"message": error or content.decode(errors="replace")}
        said = f"The upstream answered {status}: {self._quote(error.get('message'))}"
        if status in (401, 403):
            # What it says may hold a part of the key, which is not the client's.
            return ServiceError(f"The upstream answered {status}. Check {KEY_VARIABLE}.")
        if status not in _CLIENTS_FAULTS:
            return NotThereError(502, said) if status in _NO_ROUTE else ServiceError(said)
        code, param = (error.get(name) and self._quote(error[name]) for name in ("code", "param"))
        wait = response.headers.get("Retry-After", "")
        headers = {"Retry-After": wait} if wait.isascii() and wait.isdecimal() else None
        refusal = NotThereError if status in _NO_ROUTE else ApiError
        return refusal(status, said, code=code, param=param, headers=headers)

    def _quote(self, said: object) -> str:
        return quote(said, self._key, 500)


@dataclass(frozen=True)
class UpstreamModel:
    """A `Model` at an endpoint. Without a name, it is whichever a request asks for."""

    upstream: Upstream
    name: str | None

    async def complete(self, body: Json) -> Json:
        completion = await self.upstream.ask("chat/completions", self._passed_on(body))
        if not _endings(completion):
            raise ServiceError("The upstream sent a completion with no choices.")
        return completion

    async def stream(self, body: Json) -> AsyncGenerator[Json, None]:
        has_ended = False
        chunks = self.upstream.events("chat/completions", self._passed_on(body))
        async with aclosing(chunks):
            async for chunk in chunks:
                has_ended |= any(_endings(chunk))
                yield chunk
        if not has_ended:
            raise ServiceError("The upstream's stream ended before its answer did.")

    async def respond(self, body: Json) -> AsyncGenerator[tuple[Json, Choice | None], None]:
        """Pass on a request to the Responses API. Yields its response, or else its events.

        Each comes with the answer, if it holds a finished one.
        """
        if not body.get("stream"):
            response = await self.upstream.ask("responses", self._passed_on(body))
            yield response, _answer_in(response)
            return
        async with aclosing(self.upstream.events("responses", self._passed_on(body))) as events:
            async for event in events:
                has_ended = event.get("type") in ENDINGS
                yield event, _answer_in(event.get("response")) if has_ended else None
                if has_ended or event.get("type") in ("response.failed", "error"):
                    return
        raise ServiceError("The upstream's stream ended before its answer did.")

    def _passed_on(self, body: Json) -> Json:
        """The body without Ratoon's labels, since OpenAI refuses metadata without ``store``."""
        metadata = {k: v for k, v in (body.get("metadata") or {}).items() if k not in LABELS}
        own = {"model": self.name, "metadata": metadata}
        rest = {name: value for name, value in body.items() if name != "metadata"}
        return rest | {name: value for name, value in own.items() if value}


def _endings(body: Json) -> list[str | None]:
    try:
        return [choice.finish_reason for choice in read_choices([body])]
    except DataError as error:
        raise ServiceError(f"The upstream sent no chat completion: {error}.") from None


def _answer_in(response: object) -> Choice | None:
    try:
        return read_response(response)
    except DataError as error:
        raise ServiceError(f"The upstream sent no response: {error}.") from None


def _object(content: bytes) -> Json | None:
    with suppress(DataError):
        if isinstance(body := parse_json(content.decode(errors="replace"), mend=True), dict):
            return body
    return None


async def _whole(response: httpx.Response) -> bytes:
    return b"".join([content async for content in _bounded(response, MAX_RECORD_CHARS)])


async def _bounded(response: httpx.Response, limit: int) -> AsyncIterator[bytes]:
    async for content in response.aiter_raw():
        if response.num_bytes_downloaded > limit:
            raise ServiceError(f"The upstream sent more than {limit:,} bytes.")
        yield content
