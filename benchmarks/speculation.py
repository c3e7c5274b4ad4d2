"""Times decode with and without speculation, alone and in company, and checks that the text is the same."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.programs import CHECKOUT, SMOL_360M
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from halfbyte.modules.model.info import HeadShares
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import DEFAULT_SPECULATION, LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.model.runner import Runner

PASSAGE = (
    "The ferry leaves the north pier at seven every morning, and it takes about fourty minutes to reach the "
    "island. Most of the passengers are teachers and builders who work there during the week. In winter the "
    "crossing is often cancelled becuase of high winds, so the harbour office posts a notice the night "
    "before. Visitors who want to see the lighthouse should walk east along the sea wall, past the old net "
    "sheds, and "
    "then climb the stone steps behind the chapel. The keeper's cottage is now a small museum, wich opens at "
    "ten and closes when the last boat goes. There is one shop on the island, and it dosen't take cards, so "
    "bring some coins if you would like a cup of tea."
)
GREEDY, SAMPLED = Sampling(temperature=0), Sampling(temperature=0.7, top_p=0.9, seed=1)
REWRITE = (f"Rewrite this text with the spelling corrected:\n\n{PASSAGE}", GREEDY)
STORY = ("Write a long story about a cartographer who is afraid of maps.", SAMPLED)
TASKS = {
    "rewrite": [REWRITE],
    "free writing": [STORY],
    "2 rewrites": [REWRITE] * 2,
    "4 rewrites": [REWRITE] * 4,
    "2 rewrites and 2 stories": [REWRITE, STORY] * 2,
    "4 stories": [STORY] * 4,
}
SEQUENCES = max(map(len, TASKS.values()))


def generate(engine: Engine, tasks: list[tuple[str, Sampling]]) -> tuple[tuple[str, ...], float]:
    """The texts of requests that run together, and their tokens a second once the prompts are read."""
    for index, (prompt, sampling) in enumerate(tasks):
        own = replace(sampling, seed=index + 1)
        engine.submit(index, Request(Chat((Message("user", prompt),)), 200, own))
    texts: dict[int, str] = defaultdict(str)
    began = None
    while engine.busy:
        for index, event in engine.step():
            if isinstance(event, Exception):
                raise SystemExit(str(event))
            texts[index] += event.text if isinstance(event, Delta) else ""
        if began is None and len(texts) == len(tasks):
            engine.take_activity()
            began = perf_counter()
    rate = engine.take_activity().generated_tokens / (perf_counter() - (began or 0))
    return tuple(text for _, text in sorted(texts.items())), rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_360M)
    parser.add_argument("--gptq-bits", type=int, default=4)
    parser.add_argument("--draft-model", help="run in 4 bits, in place of any draft head that the model has")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    args = parser.parse_args()
    common = {"model_dir": args.model_dir, "threads": args.threads}
    plan = plan_load(LoadOptions(model=args.model, bits=args.gptq_bits, **common))
    model = load_model(plan, sequences=SEQUENCES, draft_head=not args.draft_model)
    draft: Runner | HeadShares | None = model.draft_head
    bare = load_model(plan, sequences=SEQUENCES) if draft else model  # a head costs even when it is idle
    if args.draft_model:
        draft = load_model(plan_load(LoadOptions(model=args.draft_model, bits=4, **common))).runner
    engines = [
        Engine(bare.runner, model.tokenizer, reuse_prefixes=False),
        Engine(
            model.runner, model.tokenizer, reuse_prefixes=False, speculate=DEFAULT_SPECULATION, draft=draft
        ),
    ]
    print("| Task | Plain, tokens/s | Speculating | Ratio |\n|---|--:|--:|--:|")
    for name, task in TASKS.items():
        rounds = [[generate(engine, task) for engine in engines] for _ in range(args.rounds)]
        if len({text for pair in rounds for text, _ in pair}) > 1:
            raise SystemExit(f"{name}: speculation changed the text")
        plain, guessing = (median(rate for _, rate in side) for side in zip(*rounds, strict=True))
        ratio = median(second / first for (_, first), (_, second) in rounds)
        print(f"| {name} | {plain:.1f} | {guessing:.1f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
