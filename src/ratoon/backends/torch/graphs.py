"""Decoding by a CUDA graph, which launches a step's thousand small kernels in one call."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import product

import torch
from torch import Tensor

from ratoon.backends.torch.engine import Branch
from ratoon.backends.torch.tree_decoder import TreeDecoder

logger = logging.getLogger(__name__)

LEAST_TOKENS = 8
"""Recording runs the step twice and builds the graph, which shorter answers would not repay."""

Step = Callable[[], Tensor]


class GraphedDecoder(TreeDecoder):
    """Gives every step one shape: a row for each member, finished or not."""

    def finish(self) -> None:
        super().finish()
        vars(self).pop("_recording", None)  # it may refer to this decoder, and keep the cache alive

    def _step(self, branches: Sequence[Branch]) -> Tensor:
        inputs, replay = self._recording
        tokens = [0] * len(inputs)
        for branch in branches:
            for member in branch.members:
                tokens[branch.prompt * self._members + member] = branch.tokens[-1]
        inputs.copy_(torch.tensor(tokens))
        return replay()[[b.prompt * self._members + b.members[0] for b in branches]]

    @cached_property
    def _recording(self) -> tuple[Tensor, Step]:
        rows = [[pair] for pair in product(range(len(self._paths)), range(self._members))]
        self._cache.arrange(rows, width=self._max_tokens)
        inputs = torch.zeros(len(rows), dtype=torch.long, device=self._model.device)
        return inputs, record(partial(self._forward, inputs))


def record(step: Step) -> Step:
    """A quicker ``step``, which may be run twice and whose inputs are changed in place."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    # A failed recording can spoil the device's state, so the warm-up looks for what would fail it.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        _warn_once()
        return step
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _warn_once() -> None:
    logger.warning("This model waits for the GPU within a step, so it decodes without CUDA graphs.")
