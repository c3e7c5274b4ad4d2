"""The FasterTransformer export, against NVIDIA's converter and against the model that it came from."""

import multiprocessing
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.convert import fastertransformer
from halfbyte.modules.convert.output import ConvertError
from tests.convert.commands import convert, snapshot
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

TOKENS = list(range(5, 25))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("neox"), "gpt_neox")


@pytest.fixture
def neox(original, tmp_path):
    return shutil.copytree(original, tmp_path / "neox")


def export(source, out, *words):
    return convert(source, "--to", "fastertransformer", "--out", out, "-p", 1, *words)


@pytest.mark.slow
def test_both_pairs_match_byte_for_byte_in_one_process_whose_start_method_is_set(tmp_path):
    checkpoints, before = shared_path("checkpoints"), multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        for kind in ("parallel", "sequential"):
            words = ["-i", checkpoints / f"neox-float-{kind}", "-o", tmp_path / kind, "-i_g", 2, "-p", 2]
            assert convert(*words, "-m_n", "gptneox", "-weight_data_type", "fp16") == 0
            assert snapshot(tmp_path / kind) == snapshot(checkpoints / f"neox-ft-{kind}")
        assert multiprocessing.get_start_method() == "fork"
    finally:
        multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.slow
def test_pickled_shards_give_the_same_files(neox, tmp_path, monkeypatch, zipped):
    assert export(neox, tmp_path / "first", "-i_g", 4) == 0
    tensors = {name: one.clone() for name, one in load_file(neox / "model.safetensors").items()}
    (neox / "model.safetensors").unlink()
    for index in range(2):
        shard, path = (
            dict(list(tensors.items())[index::2]),
            neox / f"pytorch_model-0000{index + 1}-of-00002.bin",
        )
        torch.save(shard, path, _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(fastertransformer, "IN_FLIGHT_BYTES", 300_000)
    assert export(neox, tmp_path / "second", "-i_g", 4) == 0
    assert snapshot(tmp_path / "first") == snapshot(tmp_path / "second")


@pytest.mark.parametrize(
    ("ranks", "config"),
    [
        (1, {"dtype": torch.bfloat16, "tie_word_embeddings": True, "attention_bias": False}),
        (3, {"hidden_size": 120, "num_attention_heads": 6, "intermediate_size": 96, "rotary_pct": 0.7}),
        (4, {"rotary_emb_base": 500, "layer_norm_eps": 0.1, "hidden_act": "gelu_fast"}),
    ],
)
@pytest.mark.slow
def test_an_export_serves_the_sources_logits(tmp_path, ranks, config):
    source = build_model(tmp_path / "source", "gpt_neox", **config)
    assert export(source, tmp_path / "out", "--tensor-parallel", ranks, "--dtype", "fp32") == 0
    model = load(tmp_path / "out", tokenizer="source")
    assert model.info.format == "fastertransformer"
    assert logit_error(logits_of(model, TOKENS), logits_of(load(source), TOKENS)) < 1e-5


def test_a_quantized_source_is_exported_as_floats_and_may_bring_its_tokenizer(tmp_path):
    source = shared_path("checkpoints") / "neox-autogptq"
    assert export(source, tmp_path / "out", "-i_g", 2, "--with-tokenizer") == 0
    exported = load(tmp_path / "out")
    assert logit_error(logits_of(exported, TOKENS), logits_of(load(source), TOKENS)) < 2e-3


def test_splits_lie_side_by_side_and_a_rank_reads_its_own_files(neox, tmp_path):
    out = tmp_path / "out"
    assert [export(neox, out, "-i_g", ranks) for ranks in (2, 1, 2)] == [0, 0, 1]
    assert sorted(path.name for path in out.iterdir()) == ["1-gpu", "2-gpu"]
    store = open_checkpoint(out / "2-gpu").store
    piece = next(piece for piece in store.shape.pieces() if piece.name.endswith("dense.weight"))
    whole = store[piece.name].read()
    (out / "2-gpu" / piece.file_names(2)[0]).unlink()
    assert torch.equal(store.read_file_of(piece, 1), whole.T[64:].flatten())
    with pytest.raises(LoadError):
        store.read_file_of(piece, 0)


def test_force_keeps_the_other_splits_and_the_tokenizer_beside_them(neox, tmp_path):
    out = tmp_path / "out"
    assert export(neox, out) == 0
    shutil.copy(neox / "tokenizer.json", out)
    before = snapshot(out)
    assert export(neox, out, "-i_g", 2, "--force") == 0
    assert before.items() < snapshot(out).items()


def test_what_the_format_cannot_hold_is_refused(neox, tmp_path, capsys):
    def refusal(source, *words):
        assert export(source, tmp_path / "out", *words) == 1 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "does not divide the model's 4 attention heads; give one of 1, 2, 4" in refusal(neox, "-i_g", 3)
    assert "GPT-NeoX alone" in refusal(build_model(tmp_path / "llama"))
    edit_tensors(neox / "model.safetensors", {"embed_out.weight": torch.full((384, 128), 1e6)})
    assert "embed_out.weight has values too large for fp16" in refusal(neox, "--dtype", "fp16")
    edit_json(neox / "config.json", rope_scaling={"type": "linear", "factor": 2})
    assert "scales its rope" in refusal(neox)


def test_a_worker_that_dies_is_named_and_leaves_nothing(neox, tmp_path):
    def kill_workers(task, done, total):
        for worker in set(multiprocessing.active_children()) - others:
            psutil.Process(worker.pid).kill()

    others = set(multiprocessing.active_children())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConvertError, match="worker process died"):
        patch.setattr(fastertransformer, "IN_FLIGHT_BYTES", 100_000)
        fastertransformer.export_fastertransformer(
            open_checkpoint(neox), tmp_path / "out", report=kill_workers
        )
    assert [path.name for path in tmp_path.iterdir()] == ["neox"]
