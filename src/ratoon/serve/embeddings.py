"""Answering ``/v1/embeddings`` with a model in this process."""

import asyncio
import base64
import struct
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from ratoon.core.errors import DataError
from ratoon.core.validation import encodable, validate
from ratoon.formats.chat_requests import Json
from ratoon.web.responses import QueueFullError

MAX_TEXTS = 2048
MAX_DIMENSIONS = 4096

_OPENAI_DIMENSIONS = {
    "text-embedding-ada-002": 1536,
    "text-embedding-3-small": 1536,
    "text-embedding-3-large": 3072,
}
"""A client that names one of these has made room for vectors of its size."""


class _Request(BaseModel):
    model: str | None = None
    input: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_TEXTS)
    ]
    dimensions: Annotated[int, Field(ge=1, le=MAX_DIMENSIONS)] | None = None
    encoding_format: Literal["float", "base64"] | None = None


_REQUEST = TypeAdapter(_Request)


class LocalEmbeddings:
    """Embeds one text at a time, so that a long request holds up no other."""

    def __init__(self, model: str, max_queue: int) -> None:
        from ratoon.backends.torch.embedder import Embedder  # a proxy does not need torch

        self._name, self._embedder = model, Embedder(model)
        self._turn, self._places = asyncio.Lock(), asyncio.Semaphore(max_queue)

    async def __call__(self, body: Json) -> Json:
        asked = _read(body)
        if self._places.locked():
            raise QueueFullError("The server has too many texts to embed. Try again shortly.")
        dimensions = asked.dimensions or _OPENAI_DIMENSIONS.get(asked.model or "")
        data: list[Json] = []
        total = 0
        async with self._places:
            for index, text in enumerate(asked.input):
                async with self._turn:
                    vector, tokens = await asyncio.to_thread(self._embedder.embed, text, dimensions)
                sent = _packed(vector) if asked.encoding_format == "base64" else vector
                data.append({"object": "embedding", "index": index, "embedding": sent})
                total += tokens
        usage = {"prompt_tokens": total, "total_tokens": total}
        return {"object": "list", "data": data, "model": self._name, "usage": usage}


def _read(body: Json) -> _Request:
    match texts := body.get("input"):
        case str():
            texts = [texts]
        case [int() | list(), *_]:
            raise DataError("must be text, since this model has tokens of its own", field="input")
    return validate(_REQUEST, body | {"input": encodable(texts)})


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
