"""Sending metrics to Weights & Biases, for those who ask."""

import logging
from typing import TYPE_CHECKING, Annotated

from ratoon.config.plugins import require_extra
from ratoon.config.settings import Mark, Needs
from ratoon.core.errors import RunError
from ratoon.core.seeds import derive_seed
from ratoon.training.extension import Extension

if TYPE_CHECKING:
    from ratoon.training.plan import Plan
    from ratoon.training.session import Session

logger = logging.getLogger(__name__)


class WandbExtension(Extension):
    """Weights & Biases."""

    wandb_project: Annotated[str | None, Mark.MAY_CHANGE] = None
    """Send the metrics to this Weights & Biases project."""
    wandb_entity: Annotated[str | None, Mark.MAY_CHANGE, Needs("wandb_project")] = None
    """The team or user that owns the project."""
    wandb_run_name: Annotated[str | None, Mark.MAY_CHANGE, Needs("wandb_project")] = None
    """The run's name there."""

    def check(self, plan: "Plan") -> None:
        if self.wandb_project:
            require_extra("wandb", "--wandb-project")

    def join(self, session: "Session") -> None:
        """Without a key, its run is kept offline in the run's folder."""
        if not self.wandb_project:
            return
        import wandb

        folder = session.folder
        offline = not wandb.login(prompt=False) if wandb.Settings().mode == "online" else None
        if offline:
            logger.warning(
                "No Weights & Biases key is set, so its run stays offline in %s.", folder
            )
        try:
            run = wandb.init(
                project=self.wandb_project,
                entity=self.wandb_entity,
                name=self.wandb_run_name or folder.name,
                id=f"{session.state.run_id}-{derive_seed(str(folder)):x}",
                resume="allow",
                dir=folder,
                config=session.plan.config.saved(),
                # Its description of the process would hold the command line, and so any password.
                settings=wandb.Settings(x_disable_meta=True),
                mode="offline" if offline else None,
            )
        except wandb.Error as error:
            raise RunError(f"Weights & Biases refused the run: {error}") from error
        session.stack.enter_context(run)
        session.listeners.append(
            lambda line: run.log({k: v for k, v in line.items() if v is not None}, line["step"])
        )
