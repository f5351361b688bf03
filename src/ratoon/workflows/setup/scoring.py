"""From settings to a scorer."""

import weakref

from ratoon.core.errors import ConfigError
from ratoon.rewards import Judge, Scorer, load_archetypes
from ratoon.rewards.judge import Cache, ChatModel
from ratoon.workflows.settings.logs import ScoringConfig, StoreConfig
from ratoon.workflows.settings.model import ModelConfig


def build_scorer(config: ScoringConfig) -> Scorer:
    """Check the settings. A judge's libraries and its cache are opened only if there is one.

    Verdicts are kept in the config's store, or locally if it names only files or Babylon's table.
    """
    archetypes = load_archetypes(config.rubrics)
    archetype = None if config.archetype is None else archetypes[config.archetype]
    return Scorer(archetype, _judge(config), default=archetypes["default"])


def _judge(config: ScoringConfig) -> Judge | None:
    if not config.judge_model:
        if config.judge_url or config.judge_temperature:
            raise ConfigError("--judge-url and --judge-temperature need --judge-model.")
        return None
    identity = f"{config.judge_model} at temperature {config.judge_temperature}"
    return Judge(_model(config.judge_model, config), _cache(config), identity=identity)


def _model(name: str, config: ScoringConfig) -> ChatModel:
    from ratoon.rewards.chat_models import EndpointModel, LocalModel

    if (config.judge_url or "").lower() != "local":
        return EndpointModel(name, config.judge_url, config.judge_temperature)

    from ratoon.workflows.setup.model import ModelSetup

    setup = ModelSetup(ModelConfig(model=name))
    return LocalModel(setup.load, setup.renderer, config.judge_temperature)


def _cache(config: ScoringConfig) -> Cache:
    from ratoon.store import LOCAL_URL
    from ratoon.workflows.setup.store import open_store

    given = dict(config)
    url = given.get("database_url") or (LOCAL_URL if given.get("data") else None)
    store = open_store(StoreConfig(database_url=url))
    verdicts = store.verdicts
    weakref.finalize(verdicts, store.close)
    return verdicts
