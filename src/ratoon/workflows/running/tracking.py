"""Sending metrics to Weights & Biases, for those who ask."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ratoon.core.errors import ConfigError, RunError
from ratoon.core.seeds import derive_seed
from ratoon.training.journal import Listener
from ratoon.workflows.settings.layers import saved_settings
from ratoon.workflows.settings.train import TrainConfig
from ratoon.workflows.setup.extras import require_extra

logger = logging.getLogger(__name__)


def check_tracking(config: TrainConfig) -> None:
    """Refuse settings that `tracking` could not honour."""
    if config.wandb_project:
        require_extra("wandb", "--wandb-project")
    if (config.wandb_entity or config.wandb_run_name) and not config.wandb_project:
        raise ConfigError("--wandb-entity and --wandb-run-name need a --wandb-project.")


@contextmanager
def tracking(config: TrainConfig, folder: Path, run_id: str) -> Iterator[list[Listener]]:
    """Yield the journal's listeners. Without a key, the run is kept offline in the folder."""
    if not config.wandb_project:
        yield []
        return

    import wandb

    offline = not wandb.login(prompt=False) if wandb.Settings().mode == "online" else None
    if offline:
        logger.warning("No Weights & Biases key is set, so its run stays offline in %s.", folder)
    try:
        run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_entity,
            name=config.wandb_run_name or folder.name,
            id=f"{run_id}-{derive_seed(str(folder)):x}",
            resume="allow",
            dir=folder,
            config=saved_settings(config),
            # Its description of the process would hold the command line, and so any password.
            settings=wandb.Settings(x_disable_meta=True),
            mode="offline" if offline else None,
        )
    except wandb.Error as error:
        raise RunError(f"Weights & Biases refused the run: {error}") from error
    with run:
        yield [lambda line: run.log({k: v for k, v in line.items() if v is not None}, line["step"])]
