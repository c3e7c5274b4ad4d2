"""Who gets what, and cutting packed weights."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.random_weights import RandomWeights, shape_spec
from halfbyte.loaders.sources.fastertransformer import ExportStore
from halfbyte.loaders.spec import LayerSpec
from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.ranks import torchrun_rank
from halfbyte.modules.model.lazy_model import RandomModel
from halfbyte.modules.model.parallel.leader import spare_memories, uses_nccl
from halfbyte.modules.model.parallel.rank import RankReport, rank_gpu
from halfbyte.modules.model.parallel.shard import ShardedGraph, ShardedWeights, select_inputs
from halfbyte.modules.model.parallel.split import split
from halfbyte.modules.model.plan import ModelRequest
from halfbyte.modules.model.rank_info import RankInfo
from tests.kernels.table_weights import FORMS, random_table_weight
from tests.scale.steps import lazy_model
from tests.shared import shared_path

TINY = shape_spec("llama-tiny")


def tiny_with(heads, kv_heads, width=384):
    attention = SelfAttention(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=1)
    return replace(TINY, layers=(LayerSpec(attention, Mlp(width, "silu", True)),), vocab_size=width + 1)


@given(st.integers(1, 9), st.integers(1, 5), st.integers(45, 9000), st.data())
def test_every_head_column_and_logit_has_one_rank(kv_heads, group, width, data):
    heads = kv_heads * group
    shards = split(tiny_with(heads, kv_heads, width), data.draw(st.integers(1, heads)))
    attentions, mlps = zip(*(shard.layers[0] for shard in shards), strict=True)
    for ranges, count in (
        ([own.outputs["query"] for own in attentions], heads),
        ([own.inputs["output"] for own in attentions], heads),
        *(([(own.outputs | own.inputs)[role] for own in mlps], width) for role in ("gate", "up", "down")),
        ([shard.vocabulary for shard in shards], width + 1),
    ):
        assert all(ranges)
        assert [index for own in ranges for index in own] == list(range(count))
    for own in attentions:  # attention pairs them by position
        queries, keys = own.outputs["query"], own.outputs["key"]
        assert own.outputs["value"] == keys
        assert [head // group for head in queries] == [
            kv for kv in keys for _ in range(len(queries) // len(keys))
        ]


def test_fifteen_heads_over_five_go_by_whole_groups():
    spec = tiny_with(15, 5)
    mixers = [shard.spec.layers[0].mixer for shard in split(spec, 2)]
    assert [(own.num_attention_heads, own.num_key_value_heads) for own in mixers] == [(6, 2), (9, 3)]
    with pytest.raises(LoadError, match=r"16 ranks cannot share .* from 1 to 15"):
        split(spec, 16)


@given(st.integers(1, 400), st.integers(1, 8))
def test_a_table_weights_columns_are_cut_at_whole_groups(groups, ranks):
    attention = SelfAttention(num_attention_heads=8, num_key_value_heads=8, head_dim=32)
    spec = replace(TINY, layers=(LayerSpec(attention, Mlp(32 * groups, "silu", True)),))
    if groups < ranks:
        with pytest.raises(LoadError, match=f"{groups} groups of 32 MLP columns; use from 1 to {groups}"):
            split(spec, ranks, 32)
        return
    ranges = [shard.layers[0][1].inputs["down"] for shard in split(spec, ranks, 32)]
    assert [own.start for own in ranges] == [0, *(own.stop for own in ranges[:-1])]
    assert all(own and own.start % 32 == 0 for own in ranges) and ranges[-1].stop == 32 * groups


def test_heads_that_end_inside_a_group_are_refused_with_the_counts_that_work():
    attention = SelfAttention(num_attention_heads=6, num_key_value_heads=6, head_dim=80)
    spec = replace(TINY, layers=(LayerSpec(attention, TINY.layers[0].feed_forward),))
    assert len(split(spec, 2)) == 2 and len(split(spec, 3, 32)) == 3
    with pytest.raises(LoadError, match=r"2 ranks cannot share 6 attention heads of 80 .*; use 1, 3 \("):
        split(spec, 2, 32)


@pytest.mark.parametrize("form", FORMS)
def test_some_inputs_of_a_table_weight_keep_their_values(form):
    weight = random_table_weight(form, 5, 800)
    for start, stop in [(0, 96), (32, 800), (64, 352), (128, 160), (256, 768), (416, 800)]:
        part = select_inputs(weight, torch.arange(start, stop))
        assert torch.equal(part.dequantize(), weight.dequantize()[:, start:stop])
        assert start % 256 or part.block_groups == weight.block_groups
    for runs in ([(0, 128), (256, 384)], [(256, 512), (544, 640)], [(0, 256), (512, 800)]):
        inputs = torch.cat([torch.arange(*run) for run in runs])
        assert torch.equal(select_inputs(weight, inputs).dequantize(), weight.dequantize()[:, inputs])


@given(st.sampled_from([2, 3, 4, 8]), st.sampled_from([16, 48, 128, 200]), st.booleans(), st.data())
def test_some_inputs_of_a_packed_weight_keep_their_values(bits, group_size, act_order, data):
    random, groups = torch.Generator().manual_seed(0), -(-200 // group_size)
    codes, zeros = (torch.randint(2**bits, (rows, 5), generator=random) for rows in (200, groups))
    order = torch.randperm(200, generator=random) // group_size if act_order else None
    scales = torch.rand(groups, 5, generator=random)
    weight = QuantizedWeight.from_codes(codes, scales, zeros, bits, group_size, order)
    ends = st.sampled_from([0, 1, 32, 50, 64, 128, 192, 200])
    inputs = torch.arange(*sorted(data.draw(st.sets(ends, min_size=2, max_size=2))))
    part = select_inputs(weight, inputs)
    assert torch.equal(part.dequantize(), weight.dequantize()[:, inputs])
    assert (part.bits, len(part.scales)) == (bits, len(weight.input_groups()[inputs].unique()))


def test_act_order_leaves_the_mlps_groups_whole():
    layer = ShardedWeights(RandomWeights(TINY, 4, 64, True), split(TINY, 2)[1]).layer(0)
    down = layer.feed_forward.linears["down"].weight
    assert (down.group_index, len(down.scales)) == (None, 3)


@pytest.mark.parametrize(("parallel_residual", "count"), [(False, 2), (True, 1)])
def test_all_reduces_in_a_layer(parallel_residual, count):
    spec = replace(TINY, parallel_residual=parallel_residual)
    shard = split(spec, 2)[1]
    ops = ShardedGraph(shard, None, sum).layer_ops(0, ShardedWeights(RandomWeights(spec), shard).layer(0))
    assert [getattr(op, "function", None) for op in ops].count(sum) == count


def test_a_rank_reads_its_own_files_of_an_export_alone(monkeypatch):
    model = lazy_model(shared_path("checkpoints") / "neox-ft-parallel", ranks=2)
    read, original = set(), ExportStore.read_file_of

    def read_file_of(store, piece, rank=0):
        read.update([rank] if len(piece.file_names(2)) > 1 else [])
        return original(store, piece, rank)

    monkeypatch.setattr(ExportStore, "read_file_of", read_file_of)
    model.weights(1, 2).layer(0)
    assert read == {1}


def test_the_export_for_this_many_ranks_is_preferred(tmp_path):
    export = shared_path("checkpoints") / "neox-ft-parallel" / "2-gpu"
    for name in ("1-gpu", "2-gpu"):
        (tmp_path / name).symlink_to(export)
    found = [lazy_model(tmp_path, ranks).checkpoint.store.path.name for ranks in (1, 2, 4)]
    assert found == ["1-gpu", "2-gpu", "1-gpu"]


def test_two_ranks_of_the_7b_shape_each_plan_for_little_over_half():
    model = RandomModel(ModelRequest("llama-7b", random=True))
    whole = model.footprint(choose_backend("cpu", 1))
    assert [shard.spec.layer_parameters for shard in split(model.spec, 2)] == [
        model.spec.layer_parameters / 2
    ] * 2
    assert (whole.total + whole.inputs) / 2 < 0.6 * whole.total


@pytest.mark.parametrize(
    ("local_rank", "gpus", "gpu"), [(0, 2, 0), (1, 2, 1), (3, 2, 1), (2, 1, 0), (1, 0, 0)]
)
def test_a_rank_takes_a_gpu_of_its_own_machine(monkeypatch, local_rank, gpus, gpu):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    rank_info = RankInfo(
        rank=4 + local_rank, ranks=8, local_rank=local_rank, local_ranks=4, store_host="", store_port=0
    )
    assert rank_gpu(rank_info) == gpu


def report(memory, free_bytes=1000, on_gpu=True):
    sizes = {"free_bytes": free_bytes, "weight_bytes": 400, "cache": CacheShape(10)}
    return RankReport(model="", kernels="", on_gpu=on_gpu, memory=memory, **sizes)


def test_ranks_on_one_device_share_its_memory():
    apart = spare_memories("m", [report("a"), report("b", 700)])
    assert apart == [(CacheShape(10), 600), (CacheShape(10), 300)]
    assert set(spare_memories("m", [report("a"), report("a")])) == {(CacheShape(20), 200)}
    with pytest.raises(LoadError, match="where rank 1 runs"):
        spare_memories("m", [report("a"), report("b", 700), report("b", 700)])


def test_nccl_needs_a_gpu_for_each_rank(monkeypatch, caplog):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert uses_nccl([report("a"), report("b")])
    assert not uses_nccl([report("host", on_gpu=False)] * 2)
    assert not caplog.text
    assert not uses_nccl([report("a"), report("a")])
    assert not uses_nccl([report("a"), report("host", on_gpu=False)])
    assert "over gloo" in caplog.text


def test_torchruns_environment():
    environment = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert torchrun_rank(environment).rank == 1
    assert torchrun_rank({"RANK": "3"}) is None
    assert torchrun_rank(environment | {"RANK": "0", "WORLD_SIZE": "1"}) is None
    with pytest.raises(UsageError, match="no rank 2 of 2"):
        torchrun_rank(environment | {"RANK": "2"})
