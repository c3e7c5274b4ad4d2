"""From a blueprint to a Decoder: on one device, on several in turn, or on several ranks at once."""

import logging
import os
from collections.abc import Callable

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.offload import placed_decoder
from halfbyte.modules.model.parallel.leader import ParallelRunner, RankGroup
from halfbyte.modules.model.parallel.split import split

logger = logging.getLogger(__name__)

OnLoss = Callable[[HalfbyteError], None]


def exit_on_loss(error: HalfbyteError) -> None:
    logger.error("%s", error)
    os._exit(1)


def assemble(
    blueprint: LazyModel,
    backend: Backend,
    context_size: int,
    max_rows: int,
    sequences: int,
    on_loss: OnLoss = exit_on_loss,
) -> Decoder:
    """If another rank goes, `on_loss` is called from another thread.

    It should end the process, because a step that waits for that rank cannot be interrupted.
    """
    options = blueprint.options
    if options.tensor_parallel == 1:
        return placed_decoder(blueprint, backend, context_size, max_rows, sequences)
    split(blueprint.decoder_spec("--tensor-parallel"), options.tensor_parallel)  # refuses before any starts
    team = RankGroup(options, on_loss)
    try:
        return ParallelRunner(team, blueprint, backend, context_size, max_rows, sequences)
    except BaseException:
        team.close()
        raise
