"""vLLM as the sampler of a backend that learns."""

import asyncio
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat

from ratoon.backends.agreement import disagreement
from ratoon.backends.remote import Drawn, RemoteSampler, aside
from ratoon.backends.torch.loading import leaves_base_alone
from ratoon.core.backend import BASE, Backend, Completion, Continuation, Logprobs, Request, Sampling
from ratoon.core.errors import ModelError, ServiceError
from ratoon.core.files import publishing
from ratoon.services.json_server import JsonServer

PARTING_SECONDS = 5
"""The timeout for unloading the last adapter, which may follow a hang or Ctrl-C."""

PROBE_PROMPTS, PROBE_ANSWERS, PROBE_TOKENS = 2, 8, 32
"""The size of the sample on which vLLM is compared with the trainer."""

_NO_OTHER_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""Unless a request says otherwise, vLLM takes these from the model's generation config."""


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    token_ids: list[int]
    logprobs: _Logprobs


class _Completed(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1)]


class _Card(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Card]


async def served_models(server: JsonServer) -> list[str]:
    """The names under which a server answers."""
    return [card.id for card in (await server.ask(_Models, "/v1/models")).data]


class VllmSampler(RemoteSampler):
    """Gives the server the backend's adapter whenever ``updates`` has moved on.

    Each adapter gets a new name, since vLLM's prefix cache is keyed by the name alone. Each is
    checked before it is used, since vLLM accepts an adapter whose tensors it cannot place.

    Args:
        folder: Where adapters are written. The server must see it under the same path.
        quantised: Whether the backend keeps the base model in four bits.
    """

    name = "vLLM"

    def __init__(
        self,
        server: JsonServer,
        backend: Backend,
        decode: Callable[[list[int]], str],
        folder: Path,
        updates: Callable[[], int],
        *,
        quantised: bool = False,
    ) -> None:
        super().__init__(server, backend.context_length, decode)
        self._backend = backend
        self._folder = folder
        self._updates = updates
        self._quantised = quantised
        self._name: str | None = None
        self._loaded_at: int | None = None

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        if requests and self._loaded_at != self._updates():
            self._unload()
            self._load()
            self._check(requests, sampling)
            self._loaded_at = self._updates()
        return super().sample(requests, sampling, **options)

    def logprobs(self, continuations: Sequence[Continuation], **options: Any) -> list[Logprobs]:
        return self._backend.logprobs(continuations, **options)

    def close(self) -> None:
        """Take the last adapter off the server, if that is still there."""
        with suppress(ServiceError, TimeoutError):
            self._unload(PARTING_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self) -> None:
        name = f"ratoon-{uuid.uuid4().hex}"
        with publishing(self._folder / name) as draft:
            self._backend.export(draft)
            if not leaves_base_alone(draft):
                raise ModelError(
                    "The adapter changes whole layers, such as the embeddings, and vLLM takes only "
                    "plain LoRA. Leave out --sampler, or export it as merged and train on that."
                )
        body = {"lora_name": name, "lora_path": str(self._folder / name)}
        aside(self._server.tell("/v1/load_lora_adapter", body))
        self._name = name

    def _check(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Compare on answers drawn for the purpose, as the run's may be greedy or cut by top-p."""
        prompts = sorted({request.prompt for request in requests}, key=len)[:PROBE_PROMPTS]
        probes = list(map(Request, cycle(prompts), range(PROBE_ANSWERS)))
        plain = Sampling(min(PROBE_TOKENS, sampling.max_tokens), stop_tokens=sampling.stop_tokens)
        sampled = {
            Continuation(probe.prompt, answer.tokens): answer.logprobs
            for probe, answer in zip(probes, super().sample(probes, plain), strict=True)
        }
        score = partial(self._backend.logprobs, list(sampled))
        if problem := disagreement(
            list(sampled.values()), score(), partial(score, version=BASE), quantised=self._quantised
        ):
            raise self._server.error(f"{problem}. Mend the server, or leave out --sampler")

    def _unload(self, seconds: float | None = None) -> None:
        if name := self._name:
            self._name = None
            request = self._server.tell("/v1/unload_lora_adapter", {"lora_name": name})
            aside(asyncio.wait_for(request, seconds))
            shutil.rmtree(self._folder / name)

    async def _draw(self, prompt: list[int], settings: dict[str, Any]) -> Drawn:
        body = {"model": self._name, "prompt": prompt, "return_token_ids": True}
        answer = await self._server.ask(
            _Completed, "/v1/completions", body | _NO_OTHER_SAMPLING | settings, repeatable=True
        )
        return answer.choices[0].token_ids, answer.choices[0].logprobs.token_logprobs
