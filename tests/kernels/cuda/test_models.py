"""Whole tiny models, through loading, the decoder and the engine."""

from pathlib import Path

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.ops import Buffer, KeepOutputRows, Lookup
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Request, Sampling
from tests.engine.fakes import run, scores_of, text_of
from tests.scale.steps import lazy_model
from tests.tiny_models import GEMMA4_SHARED_KV, build_model, edit_tensors, logit_error

pytestmark = pytest.mark.slow

TOKENS = torch.randint(384, (90,), generator=torch.Generator().manual_seed(0)).tolist()
MODELS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 9, "dtype": torch.bfloat16}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "neox": ("gpt_neox", {}),
    "gptj": ("gptj", {}),
    "gpt2": ("gpt2", {"dtype": torch.float32}),
}
RELEASED = Path(__file__).parents[2] / "released/data/checkpoints"
STEPS = [
    [Span(TOKENS[:65], 0, [2, 0, 1], 65)],
    [
        Span(TOKENS[65:66], 65, [2, 0, 1]),
        Span(TOKENS[:20], 0, [3], 0, slot=1),
        Span(TOKENS[5:8], 0, [4], 2, slot=2),
    ],
    [Span(TOKENS[20:22], 20, [3], 0, slot=1)],
    *(
        [Span([7], 66 + i, [2, 0, 1]), Span([8 + i], 22 + i, [3], slot=1), Span([9], 3 + i, [4], slot=2)]
        for i in range(2)
    ),
]


def logits_of_steps(model):
    return torch.cat([model.runner.forward(Batch.of(spans)).to("cpu", copy=True) for spans in STEPS])


def error_of(load_on, gpu, folder, **options):
    actual, expected = (
        logits_of_steps(load_on(backend, folder, **options))
        for backend in (CudaBackend(gpu), ReferenceBackend())
    )
    return logit_error(actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_references_logits(load_on, gpu, tmp_path, name):
    model_type, config = MODELS[name]
    folder = build_model(tmp_path / name, model_type, **config)
    assert error_of(load_on, gpu, folder, bits=4, exact_head=True) < 4e-3


@pytest.mark.parametrize(
    ("model_type", "config", "bits"),
    [
        ("gemma4_text", GEMMA4_SHARED_KV, 4),
        *(("qwen3_5_moe_text", {"num_experts_per_tok": 4}, bits) for bits in (0, 4)),
    ],
)
def test_shared_kv_and_recurrent_state_in_ragged_steps(load_on, gpu, tmp_path, model_type, config, bits):
    """These tiny models amplify float16's rounding in a few rows. With all experts chosen, none flips."""
    folder = build_model(tmp_path / "tiny", model_type, **config)
    actual, expected = (
        logits_of_steps(load_on(backend, folder, bits=bits, exact_head=True))
        for backend in (CudaBackend(gpu), ReferenceBackend())
    )
    errors = (actual - expected).abs().amax(1) / expected.abs().max()
    assert errors.median() < 4e-3 and errors.max() < 4e-2


@pytest.mark.parametrize("bits", [0, 3, 8])
def test_other_widths_on_the_plain_path(load_on, plain_gpu, tmp_path, bits):
    assert error_of(load_on, plain_gpu, build_model(tmp_path / "tiny"), bits=bits, exact_head=True) < 4e-3


@pytest.mark.parametrize("name", ["gptq", "marlin"])
def test_quantized_files_give_the_references_logits(load_on, gpu, name):
    assert error_of(load_on, gpu, RELEASED / name, exact_head=True) < 4e-3


def test_a_rounded_head_with_a_large_mean(load_on, gpu, tmp_path):
    folder = build_model(tmp_path / "tiny")
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": (torch.randn(384, 128) / 12 + 3).half()})
    assert error_of(load_on, gpu, folder, bits=4) < 4e-3


def test_activations_that_overflow_float16(load_on, gpu, tmp_path):
    folder = build_model(tmp_path / "tiny")
    huge = {
        f"model.layers.0.mlp.{part}_proj.weight": (torch.randn(256, 128) * 200).half()
        for part in ("gate", "up")
    }
    edit_tensors(
        folder / "model.safetensors", huge
    )  # their product is in the millions, and so is the residual
    assert error_of(load_on, gpu, folder, bits=4, exact_head=True) < 4e-3


def test_gemmas_residual_stream_and_activations_beyond_float16(load_on, gpu, tmp_path):
    folder = build_model(tmp_path / "tiny", "gemma3_text", dtype=torch.bfloat16)
    norms = (
        ("post_attention_layernorm", 3e5),
        ("pre_feedforward_layernorm", 1e3),
        ("post_feedforward_layernorm", 3e5),
    )
    huge = {f"model.layers.0.{name}.weight": (torch.randn(128) * size).bfloat16() for name, size in norms}
    edit_tensors(folder / "model.safetensors", huge)
    assert error_of(load_on, gpu, folder, bits=4, exact_head=True) < 4e-3


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text", "gpt_oss"])
def test_the_engine_generates_what_it_does_on_the_reference(load_on, gpu, tmp_path, model_type):
    def generate(backend):
        model = load_on(backend, folder, bits=4, exact_head=True)
        engine = Engine(model.runner, model.tokenizer)
        for index, length in enumerate((40, 3, 18)):
            engine.submit(index, Request(tuple(TOKENS[:length]), 3 + 2 * index, Sampling(temperature=0)))
        texts = ["", "", ""]
        while engine.busy:
            for index, event in engine.step():
                texts[index] += event.text if isinstance(event, Delta) else ""
        return texts

    folder = build_model(tmp_path / "tiny", model_type)
    texts = generate(CudaBackend(gpu))
    assert all(texts)
    assert texts == generate(ReferenceBackend())


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 20, "min_p": 0.1, "repetition_penalty": 1.3}]
)
def test_shortlists_and_queued_steps_change_no_token(load_on, gpu, tmp_path, fields):
    def generate(profile):
        model.runner.profile = profile
        engine = Engine(model.runner, model.tokenizer, reuse_prefixes=False)
        return text_of(run(engine, Request((5, 6, 7), 12, Sampling(seed=0, **fields), ignore_eos=True)))

    model, queued = load_on(CudaBackend(gpu), build_model(tmp_path / "tiny"), bits=4), []
    forward = model.runner.forward
    model.runner.forward = lambda batch: queued.append(batch.device_tokens is not None) or forward(batch)
    text = generate(model.runner.profile)
    assert sum(queued) > 2
    assert text == generate(CPU_STEPS)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_queued_steps_leave_snapshots_that_the_next_turn_resumes_from(gpu, tmp_path, model_type):
    def reply(engine, prompt):
        events = run(engine, Request(tuple(prompt), 8, Sampling(temperature=0), logprobs=0))
        return scores_of(events), events[-1].timings.cache_n

    model = lazy_model(build_model(tmp_path / "tiny", model_type), bits=4, exact_head=True)
    limits = Limits(32, 128, 8, None, 5 if model.spec.cache.window else None, 8)
    runner, queued = model.runner(CudaBackend(gpu), limits), []
    forward = runner.forward
    runner.forward = lambda batch: queued.append(batch.device_tokens is not None) or forward(batch)
    engine, plain = Engine(runner), Engine(model.runner(ReferenceBackend(), limits), reuse_prefixes=False)
    following = [*TOKENS[:60], *(token.id for token in reply(engine, TOKENS[:60])[0]), 7]
    (actual, reused), (expected, _) = reply(engine, following), reply(plain, following)
    assert reused == 64 and sum(queued) > 8
    assert [each.logprob for each in actual] == pytest.approx([each.logprob for each in expected], abs=2e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_lookups_add_up_and_output_rows_are_kept(any_gpu, dtype):
    out, tokens, positions = Buffer("out", 300), torch.randn(7, 300).to(dtype), torch.randn(6, 300).to(dtype)
    ops = [Lookup(out, tokens), Lookup(out, positions, by_position=True), KeepOutputRows((out,))]
    program = CudaBackend(any_gpu).compile(ops, Limits(8, 6, 0))
    program.run(Batch.of([Span([6, 2, 3], 3, [], 2), Span([1], 0, [], 0), Span([0, 4], 0, [], 1)]))
    assert torch.equal(
        program.buffer(out)[:3].cpu(), tokens[[2, 3, 4]].float() + positions[[4, 5, 1]].float()
    )
    for span, message in [(Span([7], 0, []), "vocabulary"), (Span([0], 6, []), "position")]:
        with pytest.raises(ValueError, match=message):
            program.run(Batch.of([span]))
