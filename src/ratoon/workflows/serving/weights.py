"""From the settings of `serve` to a model whose adapters come and go."""

import asyncio
from dataclasses import replace
from itertools import count
from pathlib import Path

from ratoon.backends.torch.heap import release_memory
from ratoon.core.seeds import derive_seed
from ratoon.core.text_files import read_text
from ratoon.serve.local import LocalModel
from ratoon.serve.routing import Contender
from ratoon.serve.scheduler import Scheduler
from ratoon.tokens import Renderer
from ratoon.workflows.settings.serve import ServeConfig
from ratoon.workflows.setup.model import ModelSetup


class Weights:
    """The base model, and the adapters that are loaded on it."""

    def __init__(self, config: ServeConfig) -> None:
        self._setup = setup = ModelSetup(config)
        self.base, self.adapter = str(setup.config.model), setup.config.adapter
        self._template = read_text(config.chat_template) if config.chat_template else None
        self._seeds = (derive_seed(config.seed, number) for number in count())
        self._scheduler = Scheduler(setup.live(), config.max_queue)

    def close(self) -> None:
        self._scheduler.close()

    async def load(self, version: int | str, adapter: Path | None) -> Contender:
        """An adapter is prompted as it was in training, so each has a renderer of its own."""
        config, renderer = self._setup.config, self._setup.renderer
        if adapter and not config.adapter:
            renderer = await asyncio.to_thread(
                Renderer.load,
                self.base,
                adapter=adapter,
                template=self._template,
                template_args=config.chat_template_args,
            )
        await self._scheduler.load(_label(version), adapter)
        defaults = self._setup.sampling(config.temperature)
        model = LocalModel(
            name=config.name,
            version=_label(version),
            scheduler=self._scheduler,
            renderer=renderer,
            defaults=replace(defaults, stop_tokens=renderer.stop_tokens),
            max_length=config.max_length,
            seeds=self._seeds,
        )
        return Contender(model, version)

    async def unload(self, version: int | str) -> None:
        await self._scheduler.unload(_label(version))
        await asyncio.to_thread(release_memory)


def _label(version: int | str) -> str:
    return f"v{version}" if isinstance(version, int) else version
