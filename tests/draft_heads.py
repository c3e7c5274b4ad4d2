"""Tiny Qwen3.5 models with draft heads, and the head's arithmetic in plain torch."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

from halfbyte.modules.engine.generation import Generation
from halfbyte.modules.model.load import load_model
from tests.gguf_writer import Contents
from tests.scale.steps import plan_of
from tests.shared import shared_path
from tests.tiny_models import edit_tensors

NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def load(path, kernels="cpu", max_rows=None, **options):
    plan = plan_of(path, kernels=kernels, threads=1, context_size=256, **options)
    return load_model(plan, max_rows=max_rows, sequences=4, draft_head=True)


def copied(name, tmp_path):
    folder = shutil.copytree(shared_path(f"families/{name}"), tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


def add_head(folder):
    """Gives a folder a head with a copy of a layer of attention. Returns the head's tensors."""
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    last = max(name for name in tensors if "self_attn.q_proj" in name).partition("self_attn")[0]
    width = len(tensors[f"{last}input_layernorm.weight"])
    head = {name.replace(last, "mtp.layers.0."): one.clone() for name, one in tensors.items() if last in name}
    head |= {f"mtp.{name}.weight": torch.randn(width, generator=random) / 4 for name in NORMS}
    head["mtp.fc.weight"] = (torch.randn(width, 2 * width, generator=random) / 8).half()
    edit_tensors(folder / "model.safetensors", head)
    return head


def with_experts(tmp_path):
    """A folder and a GGUF of the mixture of experts, with a head."""
    head = add_head(folder := copied("qwen3_5_moe", tmp_path))
    contents = Contents.read(shared_path("families/qwen3_5_moe-F16.gguf"))
    stored = contents.tensors
    stored |= {name.replace("blk.2.", "blk.3."): one for name, one in stored.items() if "blk.2." in name}
    stored |= {
        f"blk.3.nextn.{own}.weight": head[f"mtp.{name}.weight"].numpy() + 1 for name, own in NORMS.items()
    }
    stored["blk.3.nextn.eh_proj.weight"] = head["mtp.fc.weight"].numpy()
    contents.metadata |= {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    return folder, contents.write(tmp_path / "moe.gguf")


class PlainHead:
    """A folder's head as llama.cpp and vLLM compute it, on the hidden states of transformers' decoder."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._tensors = {name: one.float() for name, one in load_file(folder / "model.safetensors").items()}
        config = json.loads((folder / "config.json").read_text())
        self._config = config.get("text_config", config)
        self._hidden = cache(lambda text: self._model.model(torch.tensor([text])).last_hidden_state[0])

    @torch.no_grad()
    def logits(self, text, known, guesses):
        """Of the token after the first `known` of a text and the guesses that follow those."""
        tokens, hidden = [*text[:known]], self._hidden(tuple(text))[: known - 1]
        before = torch.cat([torch.zeros_like(hidden[:1]), hidden])
        for guess in guesses:
            before = torch.cat([before, self._outputs(tokens, before)[-1:]])
            tokens.append(guess)
        return self._model.lm_head(self._outputs(tokens, before)[-1])

    def _outputs(self, tokens, before):
        embedded = self._model.get_input_embeddings()(torch.tensor(tokens))
        both = self._norm(embedded, "pre_fc_norm_embedding"), self._norm(before, "pre_fc_norm_hidden")
        x = self._linear(torch.cat(both, 1), "fc")
        x = x + self._attention(self._norm(x, "layers.0.input_layernorm"))
        x = x + self._feed_forward(self._norm(x, "layers.0.post_attention_layernorm"))
        return self._norm(x, "norm")

    def _attention(self, x):
        own, width = "layers.0.self_attn", self._config["head_dim"]
        queries, gates = self._linear(x, f"{own}.q_proj").view(len(x), -1, 2, width).unbind(2)
        keys, values = (self._linear(x, f"{own}.{part}_proj").view(len(x), -1, width) for part in "kv")
        queries = self._turned(self._norm(queries, f"{own}.q_norm"))
        keys = self._turned(self._norm(keys, f"{own}.k_norm"))
        heads = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        seen = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self._linear((seen[0].transpose(0, 1) * gates.sigmoid()).flatten(1), f"{own}.o_proj")

    def _turned(self, heads):
        rope = self._config["rope_parameters"]
        pairs = int(heads.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = torch.arange(len(heads))[:, None, None] * rope["rope_theta"] ** (
            -torch.arange(pairs) / pairs
        )
        turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    def _feed_forward(self, x):
        own = "layers.0.mlp"
        if "num_experts" not in self._config:
            return self._mlp(x, own)
        best, chosen = self._linear(x, f"{own}.gate").topk(self._config["num_experts_per_tok"])
        every = torch.stack(
            [self._mlp(x, f"{own}.experts.{n}") for n in range(self._config["num_experts"])], 1
        )
        routed = (every[torch.arange(len(x))[:, None], chosen] * best.softmax(1)[..., None]).sum(1)
        gate = self._linear(x, f"{own}.shared_expert_gate").sigmoid()
        return routed + gate * self._mlp(x, f"{own}.shared_expert")

    def _mlp(self, x, own):
        inner = silu(self._linear(x, f"{own}.gate_proj")) * self._linear(x, f"{own}.up_proj")
        return self._linear(inner, f"{own}.down_proj")

    def _linear(self, x, name):
        return x @ self._tensors[f"mtp.{name}.weight"].T

    def _norm(self, x, name):
        scale = (x.square().mean(-1, keepdim=True) + self._config["rms_norm_eps"]).rsqrt()
        return x * scale * (1 + self._tensors[f"mtp.{name}.weight"])


def watch_guesses(patch):
    """A list that gets each guess's sequence, the tokens then known, the earlier guesses, and the logits."""
    seen, pick = [], Generation.pick

    def watched(self, logits, guesses):
        seen.append((self.sequence, len(self.sequence.tokens), list(guesses), torch.tensor(logits)))
        return pick(self, logits, guesses)

    patch.setattr(Generation, "pick", watched)
    return seen


def errors_of(seen, plain):
    """Each watched guess's logits against the plain head's, as a share of the largest."""
    expected = torch.stack([plain.logits(own.tokens, known, guesses) for own, known, guesses, _ in seen])
    actual = torch.stack([logits for *_, logits in seen])
    return (actual - expected).abs().amax(1) / expected.abs().amax(1)
