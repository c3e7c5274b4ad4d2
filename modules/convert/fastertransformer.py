"""Exports a GPT-NeoX model for FasterTransformer, split for some number of GPUs."""

import configparser
import logging
import math
import multiprocessing
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.families.rope import frequencies
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.sources.fastertransformer_layout import ASSUMED, DTYPES, SECTION, ExportShape, Piece
from halfbyte.loaders.sources.model_folders import SPLIT_FOLDER
from halfbyte.modules.convert.export_worker import Region, cast, start_worker, write_piece
from halfbyte.modules.convert.output import ConvertError, output_folder
from halfbyte.modules.convert.writer import dequantized

logger = logging.getLogger(__name__)

IN_FLIGHT_BYTES = 768 * 2**20  # what the workers hold between them, however many they are
ACTIVATION_NAMES = {"gelu_tanh": "gelu_new"}


def export_fastertransformer(
    model: Checkpoint,
    out: Path,
    *,
    ranks: int = 1,
    dtype: str = "fp16",
    processes: int = 1,
    model_name: str = "gptneox",
    with_tokenizer: bool = False,
    force: bool = False,
    report: Report = silent,
) -> Path:
    """Writes `out/N-gpu` and gives its path. Exports for other numbers of GPUs in `out` are kept."""
    if not isinstance(model, NativeCheckpoint) or model.spec.family != "gptneox":
        raise ConvertError(
            f"{model.name} is a {model.spec.family} model, and the FasterTransformer export is for "
            "GPT-NeoX alone; convert it --to gptq, marlin or float"
        )
    shape = _shape(model, ranks)
    settings = _settings(model, shape, dtype, model_name)
    name = f"{ranks}-gpu"
    joins_others = out.is_dir() and any(SPLIT_FOLDER.fullmatch(path.name) for path in out.iterdir())
    with output_folder(out / name if joins_others else out, model.source.paths, force) as staging:
        folder = staging if joins_others else staging / name
        folder.mkdir(exist_ok=True)
        with (folder / "config.ini").open("w", encoding="utf-8") as file:
            settings.write(file)
        if with_tokenizer:
            model.source.save_tokenizer(staging)
        _write_vectors(model, folder, shape, DTYPES[dtype])
        try:
            _write_matrices(model, folder, shape, DTYPES[dtype], processes, report)
        except (BrokenProcessPool, MemoryError) as error:
            raise ConvertError(
                "a worker process died, most likely for lack of memory; try again with fewer --processes"
            ) from error
    return out / name


def _blocks(model: NativeCheckpoint) -> tuple[SelfAttention, Mlp]:
    """The blocks of a GPT-NeoX model, which are the same in every layer."""
    attention, mlp = model.spec.layers[0]
    assert isinstance(attention, SelfAttention) and isinstance(mlp, Mlp)
    return attention, mlp


def _shape(model: NativeCheckpoint, ranks: int) -> ExportShape:
    attention, mlp = _blocks(model)
    heads, inner = attention.num_attention_heads, mlp.intermediate_size
    if heads % ranks or inner % ranks:
        fitting = ", ".join(str(count) for count in range(1, heads + 1) if not heads % count + inner % count)
        what = f"{heads} attention heads" if heads % ranks else f"MLP width of {inner}"
        raise ConvertError(
            f"--tensor-parallel {ranks} does not divide the model's {what}; give one of {fitting}"
        )
    return ExportShape(
        heads=heads,
        head_dim=attention.head_dim,
        intermediate_size=inner,
        layers=len(model.spec.layers),
        vocab_size=model.spec.vocab_size,
        ranks=ranks,
    )


def _settings(
    model: NativeCheckpoint, shape: ExportShape, dtype: str, name: str
) -> configparser.ConfigParser:
    spec, config = model.spec, model.source.config
    attention, mlp = _blocks(model)
    assert attention.rotary
    rotated = 2 * len(attention.rotary.frequencies)
    outer_base = config.number(config.spelling("rotary_emb_base", "rope_theta"), 10000)
    base = config.section("rope_parameters").number("rope_theta", outer_base)
    if attention.rotary.frequencies != tuple(frequencies(rotated, base).tolist()):
        raise ConvertError(f"{config.source} scales its rope, which FasterTransformer's format cannot record")
    actual = {
        "rotary_emb_base": base,
        "layer_norm_eps": spec.norm_eps,
        "hidden_act": ACTIVATION_NAMES.get(mlp.activation, mlp.activation),
        "max_position_embeddings": max(spec.max_position_embeddings, 2048),
    }
    extra = {key: value for key, value in actual.items() if value != ASSUMED[key]}
    if unread := [f"{key} = {value}" for key, value in extra.items() if key != "max_position_embeddings"]:
        logger.warning(
            "config.ini gets %s, which halfbyte reads but FasterTransformer does not", ", ".join(unread)
        )
    values = {
        "model_name": name,
        "head_num": shape.heads,
        "size_per_head": shape.head_dim,
        "inter_size": shape.intermediate_size,
        "num_layer": shape.layers,
        "rotary_embedding": rotated,
        "vocab_size": shape.vocab_size,
        "start_id": (*config.ids("bos_token_id"), 0)[0],
        "end_id": (*config.ids("eos_token_id"), 0)[0],
        "use_gptj_residual": int(spec.parallel_residual),
        "weight_data_type": dtype,
    }
    parser = configparser.ConfigParser(interpolation=None)
    parser[SECTION] = {key: str(value) for key, value in (values | extra).items()}
    return parser


def _stored_name(model: NativeCheckpoint, piece: Piece) -> str:
    if piece.name == "embed_out.weight" or (piece.stem == "wte" and model.head.name == model.token_table):
        return f"{model.head.name}.weight"
    return model.base + piece.name.removeprefix(model.layout.base)


def _write_vectors(model: NativeCheckpoint, folder: Path, shape: ExportShape, dtype: str) -> None:
    """Values are cast first, and then divided and added in the export's type, as NVIDIA's converter does."""
    shared: dict[str, list[NDArray[Any]]] = {}
    for piece in (piece for piece in shape.pieces() if len(piece.shape) == 1):
        name = _stored_name(model, piece)
        stored = model.vector(name).numpy() if name in model.store else np.zeros(piece.shape, dtype)
        values = cast(stored, piece, dtype)
        if piece.split == "shared":
            values = values / shape.ranks
            shared.setdefault(piece.stem.split(".")[1], []).append(values)
        write_piece(folder, shape, piece, values, dtype)
    if model.spec.parallel_residual:
        for index, (attention, mlp) in shared.items():
            (folder / f"model.layers.{index}.mlp.attention.bias.sum.bin").write_bytes((attention + mlp).data)


def _write_matrices(
    model: NativeCheckpoint, folder: Path, shape: ExportShape, dtype: str, processes: int, report: Report
) -> None:
    pieces = [piece for piece in shape.pieces() if len(piece.shape) == 2]
    running: dict[Future[None], int] = {}  # with the bytes that each holds
    done = 0

    def finish_some() -> None:
        nonlocal done
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            future.result()
            del running[future]
            done += 1
        report("Writing", done, len(pieces))

    report("Writing", 0, len(pieces))
    # A context of our own leaves the process's start method alone, and forks none of torch's threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), start_worker)
    try:
        for piece in pieces:
            region = _region(model, piece)
            size = math.prod(piece.shape) * (2 if region and region.dtype.endswith("16") else 4)
            if region is None:
                size *= 2  # an array that is sent is held on both sides
            while running and sum(running.values()) + size > IN_FLIGHT_BYTES:
                finish_some()
            if region is None and size > IN_FLIGHT_BYTES:
                write_piece(folder, shape, piece, _decoded(model, piece, dtype), dtype)
                done += 1
                continue
            source = region or _decoded(model, piece, dtype)
            running[pool.submit(write_piece, folder, shape, piece, source, dtype)] = size
        while running:
            finish_some()
        report("Writing", done, len(pieces))
    finally:
        pool.shutdown(cancel_futures=True)


def _region(model: NativeCheckpoint, piece: Piece) -> Region | None:
    """Where a worker can read the matrix for itself, if it is stored plainly."""
    name = _stored_name(model, piece)
    if name in model.store and model.is_plain(name) and (location := model.store[name].location):
        return Region(*location, str(model.store[name].dtype).removeprefix("torch."))
    return None


def _decoded(model: NativeCheckpoint, piece: Piece, dtype: str) -> NDArray[Any]:
    name = _stored_name(model, piece)
    if name in model.store:
        weight = model.tensor(name)
    else:
        weight = model.projection(next(one for one in model.linears if f"{one.name}.weight" == name)).weight
    values = dequantized(weight, getattr(torch, dtype)) if isinstance(weight, QuantizedWeight) else weight
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()
