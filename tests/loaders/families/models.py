"""What the tests of the families share."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from halfbyte.loaders.spec import DecoderSpec
from tests.tiny_models import VOCAB_SIZE, load, logit_error, logits_of

TOKENS = torch.randint(5, VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.no_grad()
def transformers_logits(folder, tokens=TOKENS, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens])).logits[0]


def assert_runs_natively(folder, expected, limit=1e-4, **options):
    model = load(folder, **options)
    assert isinstance(model.runner.spec, DecoderSpec)
    assert logit_error(logits_of(model, TOKENS[: len(expected)]), expected) < limit
    return model


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
