"""Quantizes a float checkpoint, one layer at a time."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.host import GIB, available_memory
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.quantize.allocation import choose_options
from halfbyte.modules.quantize.layer_matrices import Form
from halfbyte.modules.quantize.layers import LayerQuantizer, embed, layer_inputs
from halfbyte.modules.quantize.outer import read_matrix, round_head, round_table
from halfbyte.modules.quantize.saved_work import Measured, SavedWork
from halfbyte.modules.quantize.sensitivity import Sensitivity, measured_windows
from halfbyte.modules.quantize.targets import Option, Target
from halfbyte.modules.quantize.text.own_text import write_windows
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
    target: Target,
    out: Path,
    *,
    device: torch.device,
    force: bool = False,
    report: Report = silent,
) -> list[Option]:
    """Writes the quantized model to `out`, and gives what each of the target's slots became.

    `calibration` is int64 [windows, tokens]. Called again after it was stopped, it goes on from there.
    """
    _check_memory(checkpoint, target, calibration.shape, device)
    with target.output(out, force) as path, torch.no_grad():
        place = out.expanduser().resolve()
        work = SavedWork(place.with_name(f".{place.name}.quantizing"), _job(checkpoint, calibration, target))
        try:
            if (tokens := work.tokens()) is None:
                tokens = _tokens(checkpoint, calibration, report)
                work.save_tokens(tokens)
            chosen = _Run(checkpoint, tokens, target, work, device, report).quantize()
        except KeyboardInterrupt:
            logger.info("Stopped; run the same command to go on")
            raise
        except torch.OutOfMemoryError as error:
            raise HalfbyteError("the GPU ran out of memory; add --cpu to go on without it") from error
        except HalfbyteError as error:
            if not isinstance(error.__cause__, OSError):  # a drive can come back; a damaged model stays so
                work.remove()
            raise
        target.write(path, chosen, work, report)
    work.remove()
    return chosen


@dataclass(frozen=True, slots=True)
class _Run:
    """The steps between the text and the output. Each is skipped if `work` has its result."""

    checkpoint: NativeCheckpoint
    tokens: Tensor
    target: Target
    work: SavedWork
    device: torch.device
    report: Report

    def quantize(self) -> list[Option]:
        checkpoint, work, slots = self.checkpoint, self.work, self.target.slots
        chooses = any(len(slot.options) > 1 for slot in slots)
        if work.measured() is None:
            Sensitivity(checkpoint, measured_windows(self.tokens), self.device, chooses).measure(
                work, self.report
            )
        measured = work.measured()
        assert measured
        if (choices := work.choices()) is None:
            choices = self._choose(measured) if chooses else [0] * len(slots)
            work.save_choices(choices)
        chosen = [slot.options[choice] for slot, choice in zip(slots, choices, strict=True)]
        forms = {
            linear.name: Form(option.grid, slot.columns)
            for slot, option in zip(slots, chosen, strict=True)
            for linear in slot.linears
        }
        is_head_apart = self._round_tables(chosen, measured)
        self._round_layers(forms)
        if is_head_apart and (grid := forms[checkpoint.head.name].grid) and checkpoint.head.name not in work:
            state = work.state()
            assert state
            work.save_matrix(checkpoint.head.name, round_head(checkpoint, grid, *state[1:], self.device))
        return chosen

    def _choose(self, measured: Measured) -> list[int]:
        choices = choose_options(self.checkpoint, self.target, measured.effects, self.report)
        sizes: Counter[str] = Counter()
        for slot, choice in zip(self.target.slots, choices, strict=True):
            sizes[slot.options[choice].name] += slot.options[choice].nbytes
        shares = (f"{name} {size / sizes.total():.0%}" for name, size in sizes.most_common())
        logger.info("Types by their share of the size: %s", ", ".join(shares))
        return choices

    def _round_tables(self, chosen: Sequence[Option], measured: Measured) -> bool:
        """Rounds all but the layers' large linears and an untied head. Gives whether there is such a head."""
        checkpoint, is_head_apart = self.checkpoint, False
        large = set(checkpoint.block_linears())
        for slot, option in zip(self.target.slots, chosen, strict=True):
            linear, hessian = slot.linears[0], None
            if linear.name == checkpoint.token_table:
                hessian = (
                    measured.table + measured.head if checkpoint.head in slot.linears else measured.table
                )
            elif linear == checkpoint.head:
                is_head_apart = True
                continue
            for one in slot.linears[:1] if hessian is not None else slot.linears:
                if one not in large and option.grid and one.name not in self.work:
                    weight = read_matrix(checkpoint, one)
                    rounded = round_table(weight, option.grid, hessian, measured.tokens, self.device)
                    self.work.save_matrix(one.name, rounded)
        return is_head_apart

    def _round_layers(self, forms: dict[str, Form]) -> None:
        checkpoint, work, blocks = self.checkpoint, self.work, len(self.checkpoint.spec.layers)
        if state := work.state():
            finished, exact, rounded = state
            logger.info("Resuming after block %d of %d", finished, blocks)
        else:
            finished, exact = 0, embed(checkpoint, self.tokens)
            table = work.get(checkpoint.token_table)
            rounded = exact if table is None else embed(checkpoint, self.tokens, table)
            del table
        others = layer_inputs(checkpoint, self.tokens)
        quantizer = LayerQuantizer(checkpoint, forms, self.device, exact, rounded, others)
        del state, exact, rounded

        def report_layer(index: int, share: float) -> None:
            self.report("Quantizing", round((index + share) * STEPS_A_LAYER), blocks * STEPS_A_LAYER)

        report_layer(finished, 0)
        for index in range(finished, blocks):
            weights = quantizer.quantize(index, partial(report_layer, index), work.output_hessians(index))
            work.save_block(index, weights, *quantizer.activations())
            del weights  # before the next layer's are read


def _tokens(checkpoint: NativeCheckpoint, calibration: Tensor | OwnText, report: Report) -> Tensor:
    if isinstance(calibration, Tensor):
        if calibration.max() >= checkpoint.spec.vocab_size:
            raise HalfbyteError(
                f"the tokenizer of {checkpoint.name} has tokens that its weights lack; "
                "check that both come from the same model"
            )
        return calibration
    return write_windows(checkpoint, calibration.tokenizer, calibration.backend, *calibration.shape, report)


def _job(checkpoint: NativeCheckpoint, calibration: Tensor | OwnText, target: Target) -> dict[str, Any]:
    """Whatever must be unchanged for saved work to be of use."""
    text = hashlib.sha256(calibration.numpy().data).hexdigest() if isinstance(calibration, Tensor) else None
    files = [(path, path.stat()) for path in (Path(checkpoint.source.config.source), *checkpoint.store.files)]
    return {
        "files": [[str(path.resolve()), stat.st_size, stat.st_mtime_ns] for path, stat in files],
        "target": target.job,
        "calibration": [*calibration.shape, text],
    }


def _check_memory(
    checkpoint: NativeCheckpoint, target: Target, shape: Sequence[int], device: torch.device
) -> None:
    grids = [option.grid for slot in target.slots for option in slot.options]
    bits = max((len(grid.table) - 1).bit_length() if grid else 16 for grid in grids)
    needed, free = working_bytes(checkpoint, bits, shape, device.type == "cpu"), available_memory()
    if needed > free:
        raise HalfbyteError(
            f"quantizing {checkpoint.name} needs {needed / GIB:.2f} GiB of memory, "
            f"but {free / GIB:.2f} GiB is free; close other programs or lower --windows"
        )
