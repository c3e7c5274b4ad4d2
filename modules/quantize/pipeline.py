"""Quantizes a float checkpoint into a folder, one layer at a time."""

import hashlib
import logging
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.host import GIB, available_memory
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.convert.output import output_folder
from halfbyte.modules.convert.writer import write_quantized
from halfbyte.modules.quantize.gptq import DAMPING
from halfbyte.modules.quantize.layers import LayerQuantizer, embed, layer_inputs
from halfbyte.modules.quantize.own_text import write_windows
from halfbyte.modules.quantize.saved_work import SavedWork
from halfbyte.modules.quantize.settings import Scheme
from halfbyte.modules.quantize.working_memory import working_bytes

logger = logging.getLogger(__name__)

STEPS_A_LAYER = 100  # of the progress bar


@dataclass(frozen=True, slots=True)
class OwnText:
    """Asks the model to write its calibration windows."""

    tokenizer: Tokenizer
    backend: Backend
    shape: tuple[int, int]  # windows, and tokens in each


def quantize_model(
    checkpoint: NativeCheckpoint,
    calibration: Tensor | OwnText,
    scheme: Scheme,
    out: Path,
    *,
    format_name: Literal["gptq", "marlin"] = "gptq",
    device: torch.device,
    force: bool = False,
    report: Report = silent,
) -> None:
    """Writes the quantized model to `out`.

    `calibration` is int64 [windows, tokens]. Called again after it was stopped, it goes on from there.
    """
    windows, window = calibration.shape
    _check_memory(checkpoint, scheme, windows * window, device)
    with output_folder(out, checkpoint.source.paths, force) as folder, torch.no_grad():
        work = SavedWork(folder.with_suffix(".quantizing"), _job(checkpoint, calibration, scheme))
        try:
            if (tokens := work.tokens()) is None:
                tokens = _tokens(checkpoint, calibration, report)
                work.save_tokens(tokens)
            _quantize_blocks(checkpoint, tokens, scheme, work, device, report)
        except KeyboardInterrupt:
            logger.info("Stopped; run the same command to go on")
            raise
        except torch.OutOfMemoryError as error:
            raise HalfbyteError("the GPU ran out of memory; add --cpu to go on without it") from error
        except HalfbyteError as error:
            if not isinstance(error.__cause__, OSError):  # a drive can come back; a damaged model stays so
                work.remove()
            raise
        settings = {
            # GPTQModel refuses asymmetric weights in v1, which old writers got wrong.
            **({} if scheme.symmetric else {"checkpoint_format": "gptq_v2"}),
            "damp_percent": DAMPING,
            "true_sequential": True,
            "static_groups": scheme.static_groups,
            "meta": {"calibration_windows": windows, "calibration_window": window},
        }
        write_quantized(checkpoint, folder, format_name, replacements=work, settings=settings, report=report)
    work.remove()


def _quantize_blocks(
    checkpoint: NativeCheckpoint,
    tokens: Tensor,
    scheme: Scheme,
    work: SavedWork,
    device: torch.device,
    report: Report,
) -> None:
    blocks = len(checkpoint.spec.layers)
    if state := work.state():
        finished, exact, rounded = state
        logger.info("Resuming after block %d of %d", finished, blocks)
    else:
        finished, exact = 0, embed(checkpoint, tokens)
        rounded = exact
    quantizer = LayerQuantizer(checkpoint, scheme, device, exact, rounded, layer_inputs(checkpoint, tokens))
    del state, exact, rounded

    def report_layer(index: int, share: float) -> None:
        report("Quantizing", round((index + share) * STEPS_A_LAYER), blocks * STEPS_A_LAYER)

    report_layer(finished, 0)
    for index in range(finished, blocks):
        work.save_block(
            index, quantizer.quantize(index, partial(report_layer, index)), *quantizer.activations()
        )


def _tokens(checkpoint: NativeCheckpoint, calibration: Tensor | OwnText, report: Report) -> Tensor:
    if isinstance(calibration, Tensor):
        if calibration.max() >= checkpoint.spec.vocab_size:
            raise HalfbyteError(
                f"the tokenizer of {checkpoint.name} has tokens that its weights lack; "
                "check that both come from the same model"
            )
        return calibration
    return write_windows(checkpoint, calibration.tokenizer, calibration.backend, *calibration.shape, report)


def _job(checkpoint: NativeCheckpoint, calibration: Tensor | OwnText, scheme: Scheme) -> dict[str, Any]:
    """Whatever must be unchanged for saved work to be of use."""
    text = hashlib.sha256(calibration.numpy().data).hexdigest() if isinstance(calibration, Tensor) else None
    files = [(path, path.stat()) for path in (Path(checkpoint.source.config.source), *checkpoint.store.files)]
    return {
        "files": [[str(path.resolve()), stat.st_size, stat.st_mtime_ns] for path, stat in files],
        "scheme": asdict(scheme),
        "calibration": [*calibration.shape, text],
    }


def _check_memory(checkpoint: NativeCheckpoint, scheme: Scheme, tokens: int, device: torch.device) -> None:
    needed, free = working_bytes(checkpoint, scheme, tokens, device.type == "cpu"), available_memory()
    if needed > free:
        raise HalfbyteError(
            f"quantizing {checkpoint.name} needs {needed / GIB:.2f} GiB of memory, "
            f"but {free / GIB:.2f} GiB is free; close other programs or lower --windows"
        )
