"""A few steps that cover a prompt, a ragged batch, a step with no logits, and decode."""

import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.modules.model.lazy_model import open_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load

LIMITS = Limits(max_rows=512, max_positions=128, pages=16, slots=4)
TOKENS = torch.randint(300, (90,), generator=torch.Generator().manual_seed(0)).tolist()


def span(tokens, cached_tokens, pages, outputs=1):
    """A sequence's recurrent state is in the slot that is numbered as its first page."""
    return Span(tokens, cached_tokens, pages, outputs, slot=pages[0])


STEPS = [
    [span(TOKENS[:40], 0, [2, 0], 40)],
    [span(TOKENS[40:41], 40, [2, 0]), span(TOKENS[:20], 0, [3], 0), span(TOKENS[5:8], 0, [1], 2)],
    [span(TOKENS[20:22], 20, [3], 0)],
    *([span([7], 41 + i, [2, 0]), span([8 + i], 22 + i, [3]), span([9], 3 + i, [1])] for i in range(2)),
]


def logits_of_steps(runner):
    return torch.cat([runner.forward(Batch.of(spans)).to("cpu", copy=True) for spans in STEPS])


def plan_of(folder, **options):
    return plan_load(LoadOptions(model=str(folder), model_dir=folder.parent, **options))


def lazy_model(folder, ranks=1, **options):
    return open_model(plan_of(folder, **options).model, folder.parent, ranks)
