"""What an embedder or a reranker does before and after its layers, by its sentence-transformers files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast

from halfbyte.loaders.config import Config, read_file
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.side_files import MODULE_FOLDER, MODULES_FILE, module_list

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# By the flag that older configs have for each. Several are joined in this order.
POOLING_MODES: Mapping[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
GGUF_POOLING: Mapping[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    pooling: tuple[PoolingMode, ...] = ()  # empty if the files do not say
    include_prompt: bool = True  # in the pooling
    dense: tuple[Path, ...] = ()  # the folders of the linears that follow the pooling
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # each goes before a text, if asked for by name
    default_prompt: str = ""
    dimensions: int | None = None  # how many of a vector's are kept
    answer_ids: tuple[int, ...] = ()  # a decoder's tokens for "relevant" and, if it has one, for "not"


def folder_recipe(folder: Path) -> Recipe:
    transformer, model, tokenizer = (
        Config.read(folder / f"{name}.json", optional=True)
        for name in ("sentence_bert_config", "config_sentence_transformers", "tokenizer_config")
    )
    stated = model.section("prompts")
    prompts = {name: stated.text(name, "") for name in stated.values}
    default = model.text("default_prompt_name", "")
    if default and default not in prompts:
        raise model.wrong("default_prompt_name", "the name of one of its prompts")
    recipe = Recipe(
        max_tokens=_count(transformer, "max_seq_length") or _count(tokenizer, "model_max_length"),
        lower_case=transformer.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        dimensions=_count(model, "truncate_dim"),
    )
    return _with_modules(recipe, folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else recipe


def gguf_recipe(header: Header) -> Recipe:
    """A GGUF states its pooling alone. Its vectors are normalized, as llama.cpp's and Ollama's are."""
    mode = GGUF_POOLING.get(header.metadata.integer(f"{header.architecture}.pooling_type") or 0)
    return Recipe(pooling=(mode,) if mode else (), normalize=True)


def _with_modules(recipe: Recipe, path: Path) -> Recipe:
    modules = module_list(read_file(path))
    if not modules:
        raise LoadError(f"{path} should list modules, each with a type and a path; download it again")
    for place, (kind, name) in enumerate(modules):
        if name and not MODULE_FOLDER.fullmatch(name):
            raise LoadError(f"{path}: the path {name!r:.80} should be a folder beside it")
        folder, is_pooled = path.parent / name, bool(recipe.pooling)
        if kind == "Transformer" and place == 0:
            continue
        if kind == "Pooling" and not is_pooled:
            config = Config.read(folder / "config.json")
            recipe = replace(
                recipe, pooling=_modes(config), include_prompt=config.flag("include_prompt", True)
            )
        elif kind == "Dense" and is_pooled and not recipe.normalize:
            recipe = replace(recipe, dense=(*recipe.dense, folder))
        elif kind == "Normalize" and is_pooled:
            recipe = replace(recipe, normalize=True)
        elif kind == "LogitScore" and not is_pooled:
            config = Config.read(folder / "config.json")
            true = config.count("true_token_id", minimum=0)
            recipe = replace(recipe, answer_ids=(true, *config.ids("false_token_id")[:1]))
        else:
            raise LoadError(
                f"{path}: halfbyte does not run a {kind!r:.80} module as number {place}; it runs a "
                "Transformer, then either Pooling, Dense and Normalize in that order, or LogitScore"
            )
    return recipe


def _modes(config: Config) -> tuple[PoolingMode, ...]:
    modes = config.items("pooling_mode")
    if any(mode not in POOLING_MODES.values() for mode in modes):
        raise config.wrong("pooling_mode", f"one or more of {', '.join(POOLING_MODES.values())}")
    flagged = tuple(mode for key, mode in POOLING_MODES.items() if config.flag(key, False))
    return cast(tuple[PoolingMode, ...], tuple(modes)) or flagged or ("mean",)


def _count(config: Config, key: str) -> int | None:
    return config.count(key) if key in config else None
