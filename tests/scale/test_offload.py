"""Layers on different backends: the CUDA kernels in the emulator, and the native CPU kernels."""

import logging
from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.host import GIB
from halfbyte.kernels.ops import Attention, Buffer, Callback, Experts
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.cli.flags.loading import load_options
from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.main import parse
from halfbyte.modules.model import offload
from halfbyte.modules.model.load import build_runner
from halfbyte.modules.model.memory import Capacity
from halfbyte.modules.model.offload import OffloadRunner
from tests.gguf_writer import tiny_llama
from tests.scale.steps import LIMITS, lazy_model, logits_of_steps, plan_of
from tests.shared import shared_path
from tests.tiny_models import build_model, logit_error

QUANTIZED = {"bits": 4, "exact_head": True}
LAYER, HEAD = 84480 + 128 * 256, 2 * 384 * 128  # a layer's weights and 128 tokens of KV cache


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("models") / "llama", num_hidden_layers=4)


@pytest.fixture
def place(monkeypatch, gpu, caplog):
    """Loads a model on a machine whose cards have so many bytes free."""

    def card(free_bytes):
        backend = CudaBackend(gpu)
        backend.free_bytes = lambda: free_bytes
        return backend

    def on_cards(folder, free, **options):
        caplog.set_level(logging.INFO, "halfbyte")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
        monkeypatch.setattr(offload, "gpu_backend", lambda device, _: card(free[int(device[-1])]))
        first = card(free[0]) if free else CpuBackend(1)
        plan = plan_of(folder, threads=1, **options)
        capacity = Capacity(128, 64, 4, kv_bits=plan.kv_bits)
        return build_runner(lazy_model(folder, **options), plan, first, capacity)

    return on_cards


@pytest.mark.parametrize(
    ("kind", "config"),
    [("gpt_neox", {}), ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64})],
)
def test_stages_change_no_bit(tmp_path, kind, config):
    model, backend = lazy_model(build_model(tmp_path / kind, kind, **config), bits=4), CpuBackend(1)
    whole = model.runner(backend, LIMITS)
    staged = OffloadRunner(model, [(backend, range(*ends)) for ends in [(0, 0), (0, 1), (1, 2)]], LIMITS)
    assert torch.equal(logits_of_steps(staged), logits_of_steps(whole))
    assert staged.weight_bytes == whole.weight_bytes


@pytest.mark.slow
def test_a_gguf_with_tied_embeddings_runs_on_both_devices(place, tmp_path):
    path = tiny_llama({"token_embd": "Q6_K", "": "Q4_0"}, layers=2, tied=True).write(tmp_path / "a.gguf")
    runner, whole = place(path, [GIB], gpu_layers=(1,)), lazy_model(path).runner(ReferenceBackend(), LIMITS)
    assert [name.split()[0] for name in runner.kernels.split(" + ")] == ["cpu", "cuda"]
    assert logit_error(logits_of_steps(runner), logits_of_steps(whole)) < 8e-2


@pytest.mark.parametrize(
    ("free", "options", "devices", "line"),
    [
        ([GIB], {"gpu_layers": (3,)}, "cpu cuda", "GPU 0: layers 1-3, the head"),
        ([GIB, GIB], {"gpu_memory": (HEAD + LAYER, 2 * LAYER)}, "cpu cuda cuda", "GPU 1: layers 1-2"),
        ([HEAD + 2 * LAYER], {}, "cpu cuda", "does not fit the GPU"),
        ([HEAD + 2 * LAYER, GIB], {}, "cuda cuda", "GPU 1: the embeddings, layers 0-1"),
        ([GIB, GIB], {"auto_devices": True}, "cuda", "GPU 0: the embeddings, layers 0-3, the head"),
        ([], {"gpu_layers": (3,)}, "cpu", "There is no GPU"),
    ],
)
@pytest.mark.slow
def test_a_placed_model_gives_the_references_logits(place, llama, caplog, free, options, devices, line):
    runner = place(llama, free, **QUANTIZED, **options)
    assert " ".join(part.split()[0] for part in runner.kernels.split(" + ")) == devices
    assert line in caplog.text
    expected = logits_of_steps(lazy_model(llama, **QUANTIZED).runner(ReferenceBackend(), LIMITS))
    assert logit_error(logits_of_steps(runner), expected) < (4e-2 if "cpu" in devices else 4e-3)


@pytest.mark.slow
def test_an_8_bit_cache_leaves_a_card_room_for_another_layer(place, llama, caplog):
    free = [HEAD + 3 * (LAYER - 128 * (256 - 136))]
    wide = place(llama, free, **QUANTIZED)
    assert "GPU 0: layers 2-3" in caplog.text
    runner = place(llama, free, **QUANTIZED, kv_bits=8)
    assert "GPU 0: layers 1-3" in caplog.text
    assert runner.limits.kv_bits == 8
    exact, rounded = (
        logits_of_steps(lazy_model(llama, **QUANTIZED).runner(ReferenceBackend(), one.limits))
        for one in (wide, runner)
    )
    # Other activations round to other keys, so the kernels' error and the cache's add up.
    errors = logit_error(logits_of_steps(wide), exact), logit_error(rounded, exact)
    assert logit_error(logits_of_steps(runner), rounded) < 2 * sum(errors)


def test_the_fullest_device_limits_the_pages(place, llama):
    runner = place(llama, [HEAD + LAYER + 128 * 256], **QUANTIZED)
    assert runner.limits.pages == 2 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": (4,)}, "at most 2"),
        ({"gpu_memory": (GIB, GIB)}, "2 values, but there are 1"),
        ({"cpu_memory": LAYER}, "raise --cpu-memory"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(place, llama, options, message):
    with pytest.raises(LoadError, match=message):
        place(llama, [HEAD + 2 * LAYER], **QUANTIZED, **options)


def test_another_architecture_stays_whole(place, tmp_path, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    folder = build_model(tmp_path / "phi", "phi", **sizes)
    assert place(folder, [1000]).kernels.startswith("cpu")
    assert "all of it runs on the CPU" in caplog.text
    for options in ({"gpu_layers": (1,)}, {"tensor_parallel": 2}):
        with pytest.raises(LoadError, match="on one device; drop --"):
            place(folder, [GIB], **options)


def family(case):
    return shared_path("families") / case


@pytest.mark.parametrize("case", ["gemma4", "qwen3_5_moe-F16.gguf", "lfm2", "phi3"])
def test_stages_of_windows_states_and_layer_inputs_change_no_bit(case):
    model, backend = lazy_model(family(case)), CpuBackend(1)
    staged = OffloadRunner(model, [(backend, one) for one in (range(0), *model.spec.layer_groups)], LIMITS)
    assert torch.equal(logits_of_steps(staged), logits_of_steps(model.runner(backend, LIMITS)))


def compile_with_experts_summed_apart(compile_all, ops, limits):
    """Adds the experts' sum to the stream, as --cpu-moe does. Another order could flip a later rounding."""

    def split(op):
        if not (isinstance(op, Experts) and op.accumulate):
            return [op]
        total = Buffer("sum of experts", op.out.width)
        add = Callback(total, lambda rows: program.buffer(op.out)[: len(rows)].add_(rows))
        return [replace(op, out=total, accumulate=False), add]

    program = compile_all((part for op in ops for part in split(op)), limits)
    return program


@pytest.fixture
def place_on_stand_in(caplog):
    """Loads a model beside one "GPU" that computes as the CPU does, and gives the ops that it got."""

    def on_card(folder, free_bytes=GIB, **options):
        caplog.set_level(logging.INFO, "halfbyte")
        card, seen = CpuBackend(1), []
        card.name, card.free_bytes, compile_all = "cuda", lambda: free_bytes, card.compile
        card.compile = lambda ops, limits: compile_with_experts_summed_apart(
            compile_all, (seen.append(op) or op for op in ops), limits
        )
        plan = plan_of(folder, threads=1, **options)
        return build_runner(lazy_model(folder, **options), plan, card, Capacity(128, 64, 4)), seen

    return on_card


def test_layers_that_borrow_keys_stay_with_their_lender(place_on_stand_in, caplog):
    last = lazy_model(family("gemma4")).spec.layer_groups[-1]
    _, on_gpu = place_on_stand_in(family("gemma4"), gpu_layers=(len(last) - 1,))
    assert not on_gpu and f"counts as 0, and {len(last)} would take them all" in caplog.text
    _, on_gpu = place_on_stand_in(family("gemma4"), gpu_layers=(len(last),))
    assert sum(isinstance(op, Attention) for op in on_gpu) == len(last)


@pytest.mark.parametrize(
    ("case", "options"),
    [("qwen3_5_moe", {"bits": 4}), ("gemma4-moe", {}), ("gpt_oss", {}), ("mixtral", {"gpu_layers": (1,)})],
)
def test_cpu_moe_keeps_only_the_routed_experts_off_the_gpu(place_on_stand_in, caplog, case, options):
    whole, all_ops = place_on_stand_in(family(case), **options)
    runner, on_gpu = place_on_stand_in(family(case), cpu_moe=True, **options)
    assert [type(op) for op in on_gpu] == [Callback if type(op) is Experts else type(op) for op in all_ops]
    assert "CPU: the routed experts" in caplog.text and runner.weight_bytes == whole.weight_bytes
    assert logit_error(logits_of_steps(runner), logits_of_steps(whole)) == 0


def test_experts_count_against_main_memory_and_are_suggested_when_they_do_not_fit(place_on_stand_in, caplog):
    folder = family("mixtral")
    model = lazy_model(folder)
    spec, block = model.spec, model.spec.layers[0].feed_forward
    experts = 2 * 3 * len(spec.layers) * block.num_experts * block.intermediate_size * spec.hidden_size
    rest = model.footprint(CpuBackend(1)).total - experts + 128 * spec.cache.full_bytes
    place_on_stand_in(folder, rest)
    assert "runs on the CPU, which is slower; --cpu-moe would" in caplog.text
    with pytest.raises(LoadError, match="--cpu-moe would"):
        place_on_stand_in(folder, rest, gpu_layers=(len(spec.layers),))
    for free_bytes, cpu_memory, stages in ((rest, experts, 1), (rest - 1, None, 2)):
        runner, _ = place_on_stand_in(folder, free_bytes, cpu_moe=True, cpu_memory=cpu_memory)
        assert len(runner.kernels.split(" + ")) == stages
    with pytest.raises(LoadError, match="raise --cpu-memory"):
        place_on_stand_in(folder, cpu_moe=True, cpu_memory=experts - 1)


@pytest.mark.parametrize("options", [{"gpu_layers": (0,)}, {"gpu_layers": (1,)}, {"cpu_moe": True}])
def test_the_cpus_part_of_a_narrow_model_counts_at_its_own_width(place_on_stand_in, options):
    folder, rounding = family("mixtral"), {"bits": 2, "group_size": 32}
    model, cpu = lazy_model(folder, **rounding), CpuBackend(1)
    narrow = model.footprint(cpu)
    if options.get("cpu_moe"):
        block = model.spec.layers[0].feed_forward
        weights = (
            3 * len(narrow.layers) * block.num_experts * block.intermediate_size * model.spec.hidden_size
        )
        needed = weights // 32 * (8 + 4)  # a group's codes, and its scale and zero-point
    else:
        needed = narrow.total - options["gpu_layers"][0] * (narrow.layers[-1] + narrow.head)
    place_on_stand_in(folder, cpu_memory=needed, **rounding, **options)
    with pytest.raises(LoadError, match="raise --cpu-memory"):
        place_on_stand_in(folder, cpu_memory=needed - 1, **rounding, **options)


def test_cpu_moe_says_when_it_has_no_effect(place, place_on_stand_in, llama, caplog):
    place(family("mixtral"), [], cpu_moe=True)
    assert "--cpu-moe has no effect: no GPU" in caplog.text
    place_on_stand_in(llama, cpu_moe=True)
    assert "--cpu-moe has no effect: llama has no routed experts" in caplog.text
    plan_of(llama, cpu_moe=True, tensor_parallel=2)
    assert "--cpu-moe is left out" in caplog.text


@pytest.mark.slow
def test_the_cuda_kernels_hand_their_experts_to_the_cpu(place):
    folder = family("qwen3_moe")
    runner = place(folder, [GIB], cpu_moe=True)
    assert runner.kernels.startswith("cuda") and "with experts on cpu" in runner.kernels
    expected = logits_of_steps(lazy_model(folder).runner(ReferenceBackend(), LIMITS))
    errors = (logits_of_steps(runner) - expected).abs().amax(1) / expected.abs().max()
    assert errors.quantile(0.9) < 4e-3  # a near tie can change a token's experts


def options_of(flags):
    return load_options(parse(["bench", "MODEL", *flags.split()]))


def test_the_flags_and_their_old_spellings():
    for flag in ("--gpu-layers", "--n-gpu-layers", "--pre_layer", "--gptq-pre-layer"):
        assert options_of(f"{flag} 20").gpu_layers == (20,)
    assert options_of("--gpu-memory 10 3500MiB 0.5GiB").gpu_memory == (10 * GIB, 3500 << 20, GIB // 2)
    assert options_of("--gpu-layers -1") == options_of("--auto-devices")


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-layers 2 --cpu",
        "--gpu-memory 4 --kernels cpu",
        "--gpu-layers 2 --tensor-parallel 2",
        "--tensor-parallel 2 --cpu-moe",
        "--gpu-layers 9 3",
        "--gpu-layers -1 3",
        "--gpu-layers 1 2 --gpu-memory 4",
        "--gpu-memory nan",
        "--cpu-memory 0",
        "--tensor-parallel 0",
    ],
)
def test_flags_that_make_no_sense(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        options_of(flags)
