"""The settings of sampling from vLLM, and starting it for a run."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from ratoon.backends.settings import REMOTE_LIMITS
from ratoon.config.settings import Limits, Mark, Port, Unused
from ratoon.integrations.servers import (
    LOOPBACK,
    ServerExtension,
    require_program,
    start,
    wait_until_ready,
)
from ratoon.services.processes import check_free

if TYPE_CHECKING:
    from ratoon.training.plan import Plan
    from ratoon.training.session import Session

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes as its largest rank."""
_NO_VLLM = Unused("without --sampler vllm", lambda config: not config.sampler)


class VllmExtension(ServerExtension):
    """Sampling from vLLM."""

    sampler: Annotated[Literal["vllm"] | None, Mark.MAY_CHANGE] = None
    """Have a vLLM server draw the answers. By default the backend does."""
    vllm_host: Annotated[str, Field(pattern=r"^[\w.-]+$"), Mark.MAY_CHANGE, _NO_VLLM] = LOOPBACK
    """The host name or IPv4 address of vLLM."""
    vllm_port: Annotated[Port | None, Mark.MAY_CHANGE, _NO_VLLM] = None
    """Its port. By default VLLM_PORT, or 9001."""
    vllm_gpu_memory: Annotated[float, Field(gt=0, le=1), Mark.MAY_CHANGE, _NO_VLLM] = 0.45
    """The share of the GPU's memory that a vLLM which the run starts may take."""

    @property
    def port(self) -> int:
        return self.with_variable("vllm_port", "VLLM_PORT", 9001).vllm_port or 0

    def limits(self, config: Any) -> Limits | None:
        return Limits("vLLM", REMOTE_LIMITS | {"weight_sync_interval": 1}) if self.sampler else None

    def check(self, plan: "Plan") -> None:
        if self.sampler and self.port and not self.skip_services:
            require_program("vllm")

    def join(self, session: "Session") -> None:
        if not self.sampler:
            return
        from ratoon.integrations.vllm.sampler import VllmSampler, served_models
        from ratoon.services.json_server import JsonServer

        config, url = session.plan.config, f"http://{self.vllm_host}:{self.port}"
        server = JsonServer("vLLM", url, "VLLM_API_KEY", config.remote_timeout)
        if not self.skip_services:
            check_free("vLLM", self.vllm_host, self.port)
            variables = {
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
                "VLLM_NO_USAGE_STATS": "1",
                "VLLM_PORT": None,  # vLLM would take it for the port between its own processes
            }
            service = start(session, "vLLM", "vllm", self._command(session), variables)
            wait_until_ready(session, service, self.port, lambda: served_models(server))
        if config.model not in (served := session.loop.run(served_models(server))):
            raise server.error(f"serves {', '.join(served)}, and not {config.model}")
        decode, folder = session.plan.model.renderer.decode, session.folder / "vllm"
        sampler = VllmSampler(
            server,
            session.backend,
            decode,
            folder,
            lambda: session.state.updates,
            quantised=config.qlora,
        )
        session.sampler = session.stack.enter_context(closing(sampler))

    def _command(self, session: "Session") -> list[str]:
        config = session.plan.config
        options = {
            "--host": self.vllm_host,
            "--port": self.port,
            "--gpu-memory-utilization": self.vllm_gpu_memory,
            "--max-model-len": min(
                config.max_length + config.max_tokens, session.backend.context_length
            ),
            "--max-lora-rank": next((r for r in _RANKS if r >= config.lora_rank), config.lora_rank),
            "--generation-config": "vllm",
        }
        flags = [str(word) for option in options.items() for word in option]
        return ["vllm", "serve", str(config.model), "--enable-lora", *flags]
