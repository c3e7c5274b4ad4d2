"""Layers on different backends: the CUDA kernels in the emulator, and the native CPU kernels."""

import logging

import pytest
import torch

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.host import GIB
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
from tests.tiny_models import build_model, logit_error

QUANTIZED = {"bits": 4, "exact_head": True}
LAYER, HEAD = 78336 + 128 * 256, 2 * 384 * 128  # a layer's weights and 128 tokens of KV cache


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
        return build_runner(
            lazy_model(folder, **options), plan_of(folder, threads=1, **options), first, Capacity(128, 64, 4)
        )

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
