"""Loads an embedder or a reranker: from a load plan to a runner, and what comes before and after it."""

import logging
import time
from dataclasses import replace

from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.recipe import PoolingMode, Recipe
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.context import choose_kv_bits
from halfbyte.modules.model.embedding import frame as frames
from halfbyte.modules.model.embedding.frame import Frame
from halfbyte.modules.model.embedding.heads import decoder_head, dense_module, encoder_head
from halfbyte.modules.model.embedding.lazy_model import StatesModel
from halfbyte.modules.model.embedding.readout import Readout
from halfbyte.modules.model.embedding.retriever import Retriever
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.load import chosen_tokenizer, first_backend
from halfbyte.modules.model.memory import Capacity, choose_context
from halfbyte.modules.model.offload import place_model
from halfbyte.modules.model.plan import LoadPlan, Offload, TensorParallel

logger = logging.getLogger(__name__)


def load_retriever(plan: LoadPlan, found: LocalModel) -> Retriever:
    """`found` is the model that `plan` names, and its task is to embed or to rerank."""
    if plan.mmproj:
        raise LoadError(f"{plan.model.name} embeds or reranks text alone; drop --mmproj")
    backend, started = first_backend(plan.backend), time.perf_counter()
    model = StatesModel(plan.model, found.path, found.name)
    checkpoint, quantization = model.checkpoint, model.quantization
    recipe = checkpoint.source.recipe()
    tokenizer = chosen_tokenizer(checkpoint, plan.tokenizer, plan.model_dirs)
    recipe, frame, readout = (_embedder if found.task == "embed" else _reranker)(model, recipe, tokenizer)
    positions = model.spec.max_position_embeddings
    longest = min(positions, recipe.max_tokens or positions)
    context_size = min(longest, plan.context_size or choose_context(model.spec, None))
    if context_size < frame.tokens + 2:
        raise LoadError(
            f"{model.name} has no room for text in {context_size} tokens, "
            f"since it adds {frame.tokens} itself; raise --ctx-size"
        )
    if context_size < longest and not plan.context_size:
        usual = f"{model.name} reads {context_size:,} tokens of a text, not its own {longest:,}"
        logger.warning("%s. To have more, raise --ctx-size", usual)
    kv_bits = choose_kv_bits(model.name, model.spec, plan.kv_bits, found.task)
    capacity = Capacity(context_size, backend.profile.max_rows, 1, kv_bits=kv_bits)
    runner = place_model(model, _placement(plan, model), plan.backend, backend, capacity)
    info = ModelInfo(
        name=model.name,
        folder=checkpoint.source.folder,
        task=found.task,
        family=model.spec.family,
        format=model.rounding.format if model.rounding else checkpoint.format,
        bits=quantization.bits,
        group_size=quantization.group_size,
        file_type=quantization.file_type,
        kernels=runner.kernels,
        context_size=runner.limits.max_positions,
        max_context_size=longest,
        vocab_size=model.spec.vocab_size,
        named_tokens=tokenizer.named_tokens,
        weight_bytes=runner.weight_bytes,
    )
    use = f"embeds in {recipe.dimensions or readout.width} dimensions" if found.task == "embed" else "reranks"
    logger.info(
        "Loaded %s in %.1f seconds: %s, %s, up to %d tokens, kernels %s",
        *(info.name, time.perf_counter() - started, info.summary, use, info.context_size, info.kernels),
    )
    return Retriever(runner, tokenizer, info, recipe, frame, readout)


def _embedder(model: StatesModel, recipe: Recipe, tokenizer: Tokenizer) -> tuple[Recipe, Frame, Readout]:
    checkpoint = model.checkpoint
    is_qwen = checkpoint.source.config.get("model_type") == "qwen3"
    pooling: tuple[PoolingMode, ...] = recipe.pooling
    if not pooling and is_qwen:
        pooling, recipe = ("lasttoken",), replace(recipe, normalize=True)
    elif not pooling:
        logger.warning("%s does not say how to pool its tokens, so its vectors are their mean", model.name)
        pooling = ("mean",)
    readout = Readout(checkpoint.spec.hidden_size, pooling)
    for folder in recipe.dense:
        readout = replace(readout, linears=(*readout.linears, dense_module(folder, readout.width)))
    framing = frames.qwen_text_frame if is_qwen and pooling == ("lasttoken",) else frames.text_frame
    return recipe, framing(tokenizer), readout


def _reranker(model: StatesModel, recipe: Recipe, tokenizer: Tokenizer) -> tuple[Recipe, Frame, Readout]:
    checkpoint, width = model.checkpoint, model.checkpoint.spec.hidden_size
    if isinstance(checkpoint, EncoderCheckpoint):
        frame = frames.pair_frame(tokenizer, checkpoint.spec.type_vocab_size > 1)
        return recipe, frame, Readout(width, ("cls",), encoder_head(checkpoint))
    # sentence-transformers and llama.cpp keep a reranker's prompt as a template. Qwen's first did not.
    template = tokenizer.named_templates.get("rerank", tokenizer.chat_template if recipe.answer_ids else None)
    if checkpoint.model_type != "qwen3" or (template and frames.QWEN_TASK not in template):
        raise LoadError(
            f"{model.name} reranks with a prompt of its own, and halfbyte has only Qwen3-Reranker's"
        )
    yes, no = (tokenizer.encode(word, add_bos=False) for word in ("yes", "no"))
    head = decoder_head(checkpoint, recipe.answer_ids or ((*yes, *no) if len(yes + no) == 2 else ()))
    recipe = replace(recipe, default_prompt=recipe.default_prompt or frames.QWEN_INSTRUCTION)
    return recipe, frames.qwen_pair_frame(tokenizer), Readout(width, ("lasttoken",), (head,))


def _placement(plan: LoadPlan, model: StatesModel) -> Offload:
    """A server's flags may be meant for its chat model, so those that cannot apply are no fault."""
    placement = plan.placement
    if isinstance(placement, TensorParallel):
        if placement.rank_info:
            raise LoadError(f"{model.name} cannot be split among ranks; start it without torchrun")
        logger.warning("%s is not split among ranks, so --tensor-parallel is left out", model.name)
        return Offload()
    if model.divisible:
        return placement
    gpu_layers = () if any(placement.gpu_layers) else placement.gpu_layers  # an encoder stays on one device
    return replace(placement, gpu_layers=gpu_layers, asked_for=False, cpu_moe=False)
