"""Real ranks against one. A rank takes seconds to start, so each group loads many models in turn."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import psutil
import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.transfer import Kept
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.modules.model.lazy_model import CheckpointModel, RandomModel
from halfbyte.modules.model.memory import Capacity
from halfbyte.modules.model.parallel import collectives
from halfbyte.modules.model.parallel.leader import ParallelRunner, RankGroup
from halfbyte.modules.model.parallel.peers import Peers, RankLost
from halfbyte.modules.model.plan import BackendChoice, ModelRequest, TensorParallel
from halfbyte.modules.model.rank_info import RankInfo
from tests.engine.test_pictures import error_against_transformers
from tests.gguf_writer import tiny_llama
from tests.scale.steps import LIMITS, TOKENS, lazy_model, logits_of_steps
from tests.shared import SHARED, shared_path
from tests.tiny_models import build_model, load, logit_error
from tests.tiny_seers import build_seer

pytestmark = pytest.mark.slow

MANIFEST = SHARED / "checkpoints" / "manifest.json"
CASES = [case["case"] for case in json.loads(MANIFEST.read_text())] if MANIFEST.exists() else ["absent"]
SIZES = {"hidden_size": 120, "intermediate_size": 203, "vocab_size": 301}
MODELS = {
    "uneven-groups": ("llama", {**SIZES, "num_attention_heads": 15, "num_key_value_heads": 5}),
    "three-kv-heads": ("qwen2", {**SIZES, "num_attention_heads": 6, "num_key_value_heads": 3}),
    "one-kv-head": ("qwen3", {"num_key_value_heads": 1}),
    "window": ("mistral", {"sliding_window": 9}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "state-and-experts": ("lfm2_moe", {}),
    "gptj": ("gptj", {}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: build_model(root / name, kind, **config) for name, (kind, config) in MODELS.items()}


@pytest.fixture(scope="module", params=[2, 4])
def group(request, tmp_path_factory):
    losses = SimpleQueue()
    model_dir = tmp_path_factory.mktemp("none")
    group = RankGroup(TensorParallel(request.param), model_dir, BackendChoice(threads=1), losses.put)
    group.losses = losses
    yield group
    group.close()
    assert all(process.poll() is not None for process in group.processes)


def load_on(group, folder, kernels="reference", backend=None, **options):
    model, capacity = lazy_model(folder, group.peers.size, **options), Capacity(128, LIMITS.max_rows, 4)
    return ParallelRunner(
        group, model, BackendChoice(kernels), backend or choose_backend(kernels, 1), capacity
    )


def alone(folder, **options):
    return logits_of_steps(lazy_model(folder, **options).runner(ReferenceBackend(), LIMITS))


@pytest.mark.parametrize("case", CASES)
def test_checkpoints_match_transformers(group, case):
    checkpoints = shared_path("checkpoints")
    expected = load_file(checkpoints / "expected" / f"{case}.safetensors")
    tokens, logits = expected["input_ids"][0].tolist(), expected["logits"][0]
    for kernels, tolerance in [("reference", 2e-3), ("cpu", 4e-2)]:
        runner = load_on(group, checkpoints / case, kernels)
        spans = Span(tokens[:-1], 0, [0], len(tokens) - 1), Span(tokens[-1:], len(tokens) - 1, [0])
        assert (
            logit_error(torch.cat([runner.forward(Batch.of([span])) for span in spans]), logits) < tolerance
        )


@pytest.mark.parametrize("name", MODELS)
def test_awkward_shapes_give_one_ranks_logits(group, models, name):
    for options in ({}, {"bits": 3, "group_size": 64}):
        actual = logits_of_steps(load_on(group, models[name], **options))
        assert logit_error(actual, alone(models[name], **options)) < 1e-5


@pytest.mark.parametrize("tied", [False, True])
def test_a_gguf_gives_one_ranks_logits_though_its_blocks_are_cut(group, tmp_path, tied):
    types = {"token_embd": "Q6_K", "attn_output": "IQ2_XS", "attn_v": "Q5_0", "": "Q4_K"}
    path = tiny_llama(types, tied=tied).write(tmp_path / "a.gguf")
    assert logit_error(logits_of_steps(load_on(group, path)), alone(path)) < 1e-3
    whole = logits_of_steps(lazy_model(path).runner(choose_backend("cpu", 1), LIMITS))
    rounding = logit_error(whole, alone(path))
    assert logit_error(logits_of_steps(load_on(group, path, "cpu")), whole) < rounding / 2


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_reply_about_pictures_has_transformers_logits(group, tmp_path, model_type):
    folder = build_seer(tmp_path, model_type)
    assert error_against_transformers(folder, replace(load(folder), runner=load_on(group, folder))) < 2e-4


def test_a_row_does_not_depend_on_its_batch(group, models):
    runner = load_on(group, models["window"], "cpu", bits=4)
    own = Span(TOKENS[:9], 0, [0], 9)
    crowd = [Span(TOKENS, 0, range(first, first + 3), 0) for first in (1, 4, 7)]
    assert 3 * len(TOKENS) * 128 * 4 > collectives.SMALL_BYTES
    assert torch.equal(runner.forward(Batch.of([own])), runner.forward(Batch.of([*crowd, own])))


def test_every_rank_keeps_8_bit_keys_and_values(group, models):
    """Sums in another order may tip a code, which costs far less than the rounding of all of them."""
    folder, capacity = models["window"], Capacity(128, LIMITS.max_rows, 4, kv_bits=8)
    model, backend = lazy_model(folder, group.peers.size), ReferenceBackend()
    actual = logits_of_steps(ParallelRunner(group, model, BackendChoice("reference"), backend, capacity))
    expected = logits_of_steps(lazy_model(folder).runner(backend, replace(LIMITS, kv_bits=8)))
    assert (actual - expected).norm() < (alone(folder) - expected).norm() / 4


def test_a_page_and_a_slot_move_with_every_ranks_share(group, models):
    runner = load_on(group, models["state-and-experts"], "cpu")
    runner.forward(Batch.of([Span(TOKENS[:32], 0, [0], slot=0)]))
    transfer = runner.transfer()
    for kind in (Kept.PAGE, Kept.SLOT):
        transfer.write(kind, 2, transfer.read(kind, 0))
    first, second = runner.forward(Batch.of([Span([7], 32, [n, n + 1], slot=n) for n in (0, 2)]))
    assert torch.equal(first, second)


def test_each_rank_holds_its_share(group):
    model = RandomModel(ModelRequest("opt-tiny", WeightChoice(group_size=32), random=True))
    backend = choose_backend("cpu", 1)
    shares = ParallelRunner(group, model, BackendChoice("cpu"), backend, Capacity(128, 8, 1)).rank_bytes
    assert shares == [model.runner(backend, LIMITS).weight_bytes / len(shares)] * len(shares)


def test_the_cuda_kernels_run_a_rank(group, models, gpu):
    options = {"bits": 4, "exact_head": True}
    runner = load_on(group, models["uneven-groups"], backend=CudaBackend(gpu), **options)
    assert logit_error(logits_of_steps(runner), alone(models["uneven-groups"], **options)) < 4e-3


@pytest.mark.parametrize(
    ("theirs", "message"), [("gptj", "rank 1 has another"), (None, "on rank 1: no model")]
)
def test_a_rank_with_another_model_or_none_is_named(group, models, theirs, message):
    model = CheckpointModel(ModelRequest(str(models.get(theirs, "no such"))), models["gpt2"])
    with pytest.raises(LoadError, match=message):
        ParallelRunner(group, model, BackendChoice("reference"), ReferenceBackend(), Capacity(128, 8, 1))


def test_idle_ranks_sleep_and_listen_on_loopback_alone(group):
    processes = [psutil.Process(process.pid) for process in group.processes]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(1)
    assert all(sum(one.cpu_times()[:2]) - spent < 0.1 for one, spent in zip(processes, before, strict=True))
    sockets = [one for process in (psutil.Process(), *processes) for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_nccls_calls_on_a_gloo_group():
    store = torch.distributed.HashStore()

    def rank(index):
        rank_info = RankInfo(
            rank=index, ranks=3, local_ranks=3, address="127.0.0.1", store_host="", store_port=0
        )
        together = collectives.NcclCollectives(Peers(store, rank_info).group)
        first, total = torch.full((2, 1), index + 1.0), torch.full((2, 1), index + 1.0)
        together.broadcast(first)
        together.all_reduce(total)
        return together, first, total, together.gather(torch.full((2, index + 1), float(index)), [1, 2, 3])

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(rank, range(3)))
    assert all(
        first.tolist() == [[1], [1]] and total.tolist() == [[6], [6]] for _, first, total, _ in results
    )
    assert results[0][3].tolist() == [[0, 1, 1, 2, 2, 2]] * 2


def test_a_lost_rank_is_named(group, models, monkeypatch):
    """It ends each group. One's last rank falls silent, as a machine without power does."""
    runner, last = load_on(group, models["gpt2"]), group.peers.size - 1
    if last == 1:
        monkeypatch.setattr("halfbyte.modules.model.parallel.heartbeat.SILENT_BEATS", 3)
        psutil.Process(group.processes[-1].pid).suspend()
        assert "Rank 1 of 2 has not answered" in str(group.losses.get(timeout=60))
    group.processes[-1].kill()
    with pytest.raises(RankLost, match=f"Rank {last} of"):
        logits_of_steps(runner)
