"""Plans which layers run on which device. It is arithmetic on sizes, and touches no device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfbyte.kernels.host import GIB
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.model.memory import Footprint


@dataclass(frozen=True, slots=True)
class Stage:
    """Consecutive layers on one device. The first stage also embeds, and the last has the output head."""

    gpu: int | None  # None is the CPU
    layers: range
    weight_bytes: int
    kv_bytes: int  # its layers' KV pages and recurrent state, for one context
    cpu_expert_bytes: int = 0  # the routed experts of its layers, if they are not on its GPU but on the CPU


def plan_stages(
    model: Footprint,
    kv_bytes: Sequence[int],
    gpu_bytes: Sequence[int],
    gpu_layers: Sequence[int] = (),
    *,
    cpu_experts: Sequence[int] = (),
    cuts: Sequence[int] | None = None,
) -> list[Stage]:
    """The stages in the order in which they run. Whatever the GPUs do not take is left to the CPU.

    GPU 0 takes the head and as many of the last layers as fit, GPU 1 those before them, and so on. So the
    activations never return to a device. `gpu_layers` is one total for all GPUs, or a running total for
    each. Raises LoadError if those layers do not fit.

    `kv_bytes` and `cpu_experts` are for each layer; the latter are bytes of it that no GPU is to hold.
    `cuts` are the layers with which a stage may start. A GPU gets fewer layers than asked for to suit them.
    """
    count = len(model.layers)
    totals = list(gpu_layers) if len(gpu_layers) > 1 else list(gpu_layers or [count]) * len(gpu_bytes)
    stages: list[Stage] = []
    end, cuts = count, range(count) if cuts is None else cuts

    def stage(gpu: int | None, start: int) -> Stage:
        experts = 0 if gpu is None else sum(cpu_experts[start:end])
        weights = sum(model.layers[start:end]) - experts + (0 if stages else model.head)
        return Stage(gpu, range(start, end), weights, sum(kv_bytes[start:end]), experts)

    def fits(stage: Stage) -> bool:
        return stage.gpu is None or stage.weight_bytes + stage.kv_bytes <= gpu_bytes[stage.gpu]

    for gpu, total in enumerate(totals):
        starts = [start for start in cuts if count - total <= start < end]
        wanted = min(starts, default=end)
        if taken := next(filter(fits, (stage(gpu, start) for start in starts)), None):
            stages.insert(0, taken)
            end = taken.layers.start
        if end > wanted and gpu_layers and (len(gpu_layers) > 1 or gpu == len(totals) - 1):
            room = sum(gpu_bytes[: gpu + 1]) / GIB
            raise LoadError(
                f"--gpu-layers asks for {count - wanted} layers, but {room:.2f} GiB of GPU memory holds "
                f"{count - end} with their KV cache; give at most {count - end}, or lower --ctx-size"
            )

    if end or not fits(_embedding(stages[0], model)):
        stages.insert(0, stage(None, 0))
    return [_embedding(stages[0], model), *stages[1:]]


def with_cpu_sizes(stages: Sequence[Stage], model: Footprint, experts: Sequence[int]) -> list[Stage]:
    """Stages that were planned with a GPU's sizes, with the CPU's own for all that the CPU holds.

    `experts` are the bytes of each layer's routed experts there.
    """

    def resized(stage: Stage) -> Stage:
        if stage.gpu is None:
            weights = sum(model.layers[index] for index in stage.layers) + model.head * (len(stages) == 1)
            return _embedding(replace(stage, weight_bytes=weights), model)
        if stage.cpu_expert_bytes:
            return replace(stage, cpu_expert_bytes=sum(experts[index] for index in stage.layers))
        return stage

    return list(map(resized, stages))


def describe_stages(stages: Sequence[Stage]) -> list[str]:
    """Lines such as "GPU 0: layers 8-31 and the head; 2.51 GiB of weights, 0.75 GiB of KV cache"."""
    lines = []
    for stage in stages:
        first, last = stage.layers.start, stage.layers.stop - 1
        parts = ["the embeddings"] * (stage is stages[0])
        parts += [f"layers {first}-{last}" if first < last else f"layer {first}"] * bool(stage.layers)
        parts += ["the head"] * (stage is stages[-1])
        sizes = f"{stage.weight_bytes / GIB:.2f} GiB of weights, {stage.kv_bytes / GIB:.2f} GiB of KV cache"
        lines.append(f"{'CPU' if stage.gpu is None else f'GPU {stage.gpu}'}: {', '.join(parts)}; {sizes}")
    if experts := sum(stage.cpu_expert_bytes for stage in stages):
        lines.append(f"CPU: the routed experts of the layers on GPUs; {experts / GIB:.2f} GiB of weights")
    return lines


def _embedding(stage: Stage, model: Footprint) -> Stage:
    has_head = stage.layers.stop == len(model.layers)
    return replace(stage, weight_bytes=stage.weight_bytes + model.inputs - model.shared * has_head)
