"""A request's settings and a model's properties, under llama.cpp's names."""

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.llamacpp.bodies import CompletionBody
from halfbyte.modules.api.llamacpp.samplers import ANY_SEED, NAMES
from halfbyte.modules.engine.request import LARGE, SAMPLING_RANGES, Request
from halfbyte.modules.model.info import ModelInfo

ALL_AT_ZERO = ("repetition_penalty_range", "dry_penalty_last_n")  # llama.cpp's "all" is -1
# The samplers that llama.cpp has and halfbyte lacks, at the values that turn them off.
OFF = {"dynatemp_range": 0.0, "top_n_sigma": -1.0, "mirostat": 0, "min_keep": 0}
SLOTS = 16  # clients take it for how many requests to send at once. Here there are no slots, and more may run


def generation_settings(request: Request, info: ModelInfo, stream: bool) -> Json:
    sampling = request.with_defaults(info.sampling_defaults).sampling
    values = {name: getattr(sampling, name) for name in SAMPLING_RANGES}
    values |= {name: values[name] or -1 for name in ALL_AT_ZERO}
    limit = -1 if request.max_tokens is None else request.max_tokens
    return {
        "seed": ANY_SEED if sampling.seed is None else sampling.seed,
        **{NAMES.get(name, name): value for name, value in values.items()},
        **OFF,
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "stop": request.stop,
        "max_tokens": limit,
        "n_predict": limit,
        "ignore_eos": request.min_tokens == LARGE,
        "stream": stream,
        "n_probs": request.logprobs or 0,
        "post_sampling_probs": request.score_after_sampling,
        "grammar": request.grammar.text if request.grammar else "",
    }


def properties(info: ModelInfo, is_sleeping: bool) -> Json:
    defaults = CompletionBody(prompt="").request({}, None)
    return {
        "default_generation_settings": {
            "params": generation_settings(defaults, info, stream=False),
            "n_ctx": info.context_size,
        },
        "total_slots": SLOTS,
        "model_alias": info.name,
        "model_ftype": info.precision,
        "model_path": info.name,  # callers are not told the server's folders
        "modalities": {"vision": info.sees, "video": False, "audio": False},
        "endpoint_slots": False,
        "endpoint_props": False,
        "endpoint_metrics": False,  # /metrics has halfbyte's own names
        "chat_template": info.chat_template or "",
        "bos_token": info.named_tokens.get("bos_token", ""),
        "eos_token": info.named_tokens.get("eos_token", ""),
        "build_info": "halfbyte",
        "is_sleeping": is_sleeping,
    }
