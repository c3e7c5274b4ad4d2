"""What an Ollama model's Modelfile set beside its weights: sampler settings, stops and a system prompt."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

from halfbyte.loaders.sources.local.ollama import read_layers
from halfbyte.loaders.sources.local.walk import read_object, read_start
from halfbyte.loaders.tokenizer.gguf.sampling import PREFIX, gguf_sampling_defaults

logger = logging.getLogger(__name__)

# Ollama's parameters, and a GGUF's keys for the same settings.
SAMPLERS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}
REPEAT_LAST_N = 64  # Ollama's default. Ours is every token, on which the same penalty weighs far more
MOST_STOPS, LONGEST_STOP = 16, 256


@dataclass(frozen=True, slots=True)
class Modelfile:
    sampling: dict[str, float] = field(default_factory=dict)  # by a request's names
    stop: tuple[str, ...] = ()
    system: str = ""


def read_modelfile(manifest: Path) -> Modelfile:
    """From the `params` and `system` layers. They are only advice, so what is unusable gets a warning."""
    layers = read_layers(manifest) or {}
    params = {key: value for blob in layers.get("params", ()) for key, value in read_object(blob).items()}
    listed = params.get("stop")
    stops = listed if isinstance(listed, list) else [listed]
    usable = tuple(stop for stop in stops if _is_text(stop) and len(stop) <= LONGEST_STOP)[:MOST_STOPS]
    unused = [
        key[:40] for key in params if key not in SAMPLERS and (key != "stop" or len(usable) < len(stops))
    ]
    unused += ["MESSAGE"] * ("messages" in layers)
    unused += [kind for kind in ("params", "system") if not all(map(Path.is_file, layers.get(kind, ())))]
    if unused:
        name = f"{manifest.parent.name}:{manifest.name}"
        logger.warning("Not used from the Modelfile of Ollama's %s: %s", name, ", ".join(unused[:10]))
    if "repeat_penalty" in params:
        params.setdefault("repeat_last_n", REPEAT_LAST_N)
    keys = {PREFIX + SAMPLERS[key]: value for key, value in params.items() if key in SAMPLERS}
    system = "".join(read_start(blob).decode(errors="replace") for blob in layers.get("system", ())[-1:])
    return Modelfile(gguf_sampling_defaults(keys, manifest.parent), usable, system)


def _is_text(stop: object) -> TypeGuard[str]:
    """JSON can carry half a character, and a request cannot."""
    return isinstance(stop, str) and bool(stop) and stop.encode(errors="replace").decode() == stop
