"""`offer_task`: one of Ratoon's tasks as an Atropos environment, for any trainer."""

import logging
import os
from contextlib import closing
from dataclasses import replace
from typing import Any

from ratoon.backends.model import ModelSetup
from ratoon.commands.settings import OfferConfig
from ratoon.config.settings import Mark, flag
from ratoon.core.errors import ConfigError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.seeds import derive_seed
from ratoon.core.servers import read_address
from ratoon.core.task import EventLoop
from ratoon.evaluation.evaluator import RECORDED_METRICS
from ratoon.integrations.atropos.api import AtroposApi
from ratoon.integrations.atropos.environment import GenerateSampler, OfferResult, deliver
from ratoon.rollout.player import Player
from ratoon.rollout.sources import LiveSource, ProblemSampler
from ratoon.services.json_server import JsonServer
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import checked_problems

logger = logging.getLogger(__name__)


def offer_task(*, progress: Progress = no_progress, **settings: Any) -> OfferResult:
    """Play a task's training problems against an Atropos trainer's model, and deliver the groups.

    Args:
        progress: Is told how far the work has come.
        **settings: Those of `OfferConfig`. ``task`` and ``reward`` may be objects, as in `train`.

    Example:
        >>> ratoon.offer_task(task="trading", model="Qwen/Qwen2.5-0.5B-Instruct", groups=100)
    """
    given = OfferConfig.read(settings).with_task()
    if not given.model:
        raise ConfigError("Name the trainer's model with --model.")
    if idle := sorted(given.stated().keys() & given.marked(Mark.ENGINE)):
        logger.warning("No effect, as the trainer runs the model: %s.", ", ".join(map(flag, idle)))
    if given.task == "trading":
        given = given.with_defaults({"constrain": False})
    with closing(EventLoop()) as loop:
        task = given.build_task(BuildContext(loop, progress))
        problems = checked_problems(task, loop)["train"]
        if task.metric in RECORDED_METRICS:
            raise ConfigError("An environment scores fresh answers. Add --reward file.py:name.")
        lengths = {k: v for k, v in task.defaults.items() if k in ("max_tokens", "max_length")}
        model = ModelSetup(given.with_defaults(lengths), runs_here=False)
        config = model.config
        sampler = GenerateSampler(_trainer(config), config.max_length, model.renderer.decode)
        order = ProblemSampler(problems, derive_seed(config.seed, "atropos"))
        player = Player.of(model, task, sampler, config.temperature, loop)
        source, timeout = LiveSource(player, order, config.group_size), config.remote_timeout
        api, name = AtroposApi(config.api_url(), timeout), str(config.task).rpartition(":")[2]
        result = deliver(api, name, source, sampler, config.groups, timeout, loop, progress)
    return replace(result, refused=tuple(task.refused))


def _trainer(config: OfferConfig) -> JsonServer:
    url = config.generate_url or os.environ.get("RATOON_GENERATE_URL") or "http://127.0.0.1:9001"
    given_as = "--generate-url or RATOON_GENERATE_URL"
    url = read_address(url, given_as, "http://localhost:9001", "VLLM_API_KEY").url
    return JsonServer(
        "The trainer's sampler", url.removesuffix("/v1"), "VLLM_API_KEY", config.remote_timeout
    )
