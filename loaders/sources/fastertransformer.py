"""The source that is a FasterTransformer GPT-NeoX export, read as the model that it was made from."""

import configparser
import math
import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.loaders.config import Config, read_file
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.fastertransformer_layout import ASSUMED, DTYPES, SECTION, ExportShape, Piece
from halfbyte.loaders.sources.model_folders import SPLIT_FOLDER, export_folder, folder_of
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tensors import LazyTensor, TensorStore, tensor_at
from halfbyte.loaders.tokenizer.vocabulary import has_vocabulary


class ExportStore(TensorStore):
    """An export's tensors, each joined from its ranks' files."""

    only_rank: int | None = None  # if set, the other ranks' files stay unread, and their values are zeros

    def __init__(self, folder: Path) -> None:
        """`folder` holds config.ini."""
        super().__init__(folder, [])
        settings = _read_settings(folder / "config.ini")
        type_name = settings.keyword("weight_data_type", "fp32")
        if type_name not in DTYPES:
            raise settings.wrong("weight_data_type", " or ".join(DTYPES))
        self.dtype: torch.dtype = getattr(torch, DTYPES[type_name])
        self.shape = ExportShape(
            heads=settings.count("head_num"),
            head_dim=settings.count("size_per_head"),
            intermediate_size=settings.count("inter_size"),
            layers=settings.count("num_layer"),
            vocab_size=settings.count("vocab_size"),
            ranks=_count_ranks(folder),
        )
        if self.shape.heads % self.shape.ranks or self.shape.intermediate_size % self.shape.ranks:
            raise LoadError(
                f"{folder} has files for {self.shape.ranks} GPUs, which cannot share its {self.shape.heads} "
                "heads and its MLP; some are missing, so export the model again"
            )
        if (folder / f"model.layers.{self.shape.layers}.input_layernorm.weight.bin").exists():
            raise settings.wrong("num_layer", "the number of layers that the folder has files for")
        self.model_config = _model_config(settings, self.shape, DTYPES[type_name])
        for piece in self.shape.pieces():
            self._check_files(piece)
            self._tensors[piece.name] = LazyTensor(self.dtype, piece.shape, partial(self._join, piece))

    def read_file_of(self, piece: Piece, rank: int = 0) -> Tensor:
        """One file's values, flat. A piece that is not split has one file, whatever the rank."""
        names = piece.file_names(self.shape.ranks)
        layout = torch.empty(math.prod(piece.shape) // len(names), dtype=self.dtype, device="meta")
        return tensor_at(self.path / names[rank % len(names)], 0, layout).read()

    def _check_files(self, piece: Piece) -> None:
        names = piece.file_names(self.shape.ranks)
        expected = math.prod(piece.shape) // len(names) * self.dtype.itemsize
        for path in (self.path / name for name in names):
            if not path.is_file():
                raise LoadError(f"{path} is missing; export the model again")
            if (size := path.stat().st_size) != expected:
                raise LoadError(
                    f"{path} has {size} bytes, but config.ini calls for {expected}; "
                    "it is truncated, or from another model, so export the model again"
                )
            self.files.append(path)
            self.file_bytes += size

    def _join(self, piece: Piece) -> Tensor:
        if piece.split in ("whole", "shared"):
            values = self.read_file_of(piece).view(piece.shape)
            return values * self.shape.ranks if piece.split == "shared" else values
        values = torch.zeros(piece.shape, dtype=self.dtype)
        for rank, part in enumerate(self.shape.parts(piece, values.numpy())):
            if self.only_rank in (None, rank):
                torch.from_numpy(part).copy_(self.read_file_of(piece, rank).view(part.shape))
        return values


class ExportSource(Source):
    format = "fastertransformer"

    def __init__(self, folder: Path, export: Path) -> None:
        """`export` holds config.ini. It is `folder`, or one of its N-gpu folders."""
        self._store = ExportStore(export)
        super().__init__(folder, self._store.model_config)
        self.path = export
        if SPLIT_FOLDER.fullmatch(folder.name):  # it says only how the model is split
            self.name = f"{folder.parent.name}-{folder.name}"
        # An export has no tokenizer, but one may have been put in it or just above it.
        self.tokenizer_folder = next(filter(has_vocabulary, [export, export.parent]), folder)

    @property
    def tensors(self) -> TensorStore:
        return self._store

    def restrict_to_rank(self, rank: int, ranks: int) -> None:
        if self._store.shape.ranks == ranks:
            self._store.only_rank = rank


def find(path: Path, choice: WeightChoice, ranks: int) -> list[Source]:
    """The export that is split for `ranks`, if there are several."""
    folder = folder_of(path)
    export = None if (folder / "config.json").exists() else export_folder(folder, ranks)
    return [ExportSource(folder, export)] if export else []


def _read_settings(path: Path) -> Config:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_file(path).decode("utf-8-sig"))
    except (configparser.Error, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise LoadError(f"{path} is not a valid INI file ({reason}); export the model again") from error
    if SECTION not in parser:
        raise LoadError(f"{path} has no [{SECTION}] section; halfbyte reads GPT-NeoX exports alone")
    return Config(str(path), {key: value for key, value in parser[SECTION].items() if value != "None"})


def _count_ranks(folder: Path) -> int:
    """How many ranks the export has files for. The folder's name may have been changed."""
    suffixes = (re.fullmatch(r"model\..*\.(\d{1,4})\.bin", path.name) for path in folder.iterdir())
    return 1 + max((int(match[1]) for match in suffixes if match), default=0)


def _model_config(settings: Config, shape: ExportShape, dtype: str) -> Config:
    rotated = settings.count("rotary_embedding")
    fraction = rotated / shape.head_dim
    values = {
        "architectures": ["GPTNeoXForCausalLM"],
        "model_type": "gpt_neox",
        "hidden_size": shape.heads * shape.head_dim,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "vocab_size": shape.vocab_size,
        # Readers multiply and round down, which must give the same count again.
        "rotary_pct": fraction if int(fraction * shape.head_dim) == rotated else math.nextafter(fraction, 1),
        "use_parallel_residual": bool(settings.count("use_gptj_residual", 1, minimum=0)),
        "bos_token_id": next(iter(settings.ids("start_id")), None),
        "eos_token_id": next(iter(settings.ids("end_id")), None),
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
    }
    for key, assumed in ASSUMED.items():
        if isinstance(assumed, str):
            values[key] = settings.text(key, assumed)
        else:
            number = settings.number(key, assumed)
            values[key] = int(number) if number.is_integer() else number
    return Config(settings.source, values)
