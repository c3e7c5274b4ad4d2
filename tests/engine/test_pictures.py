"""Pictures from a message to the reply, on tiny random models."""

import io
import random
import shutil
import threading
from dataclasses import replace
from functools import cache

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import GenerationError, PromptTooLong, RequestError
from halfbyte.modules.engine.events import Delta, Finished
from halfbyte.modules.engine.pictures import encoder, sight
from halfbyte.modules.engine.request import Chat, Message, Picture, Request, Sampling, ToolCall
from halfbyte.modules.model.lazy_model import open_model
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.offload import OffloadRunner
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.engine.fakes import drain, run, scores_of
from tests.tiny_models import CHATML, GEMMA4_SHARED_KV, logit_error
from tests.tiny_seers import FORMS, SEERS, VOCAB_SIZE, build_seer, picture, reference_inputs, reference_model

VARIANTS = {
    "gemma4-E2B": ("gemma4", {**GEMMA4_SHARED_KV, "use_bidirectional_attention": None, "pad_token_id": 3})
}
IMAGES = [picture(90, 60), picture(50, 120, seed=1), picture(90, 60, seed=2)]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FIRST, TALL, LIKE_FIRST = map(png, IMAGES)
BOTH = Message("user", "Look: and then. Which is it?", pictures=(Picture(FIRST, 5), Picture(TALL, 15)))


def ask(*messages, tokens=4, **chat):
    return Request(
        Chat(messages, **chat), tokens, Sampling(temperature=0), ignore_eos=True, logprobs=VOCAB_SIZE
    )


def about(data, text="What is it?"):
    return Message("user", text, pictures=(Picture(data),))


def logprobs_of(events):
    return torch.tensor(
        [
            [each.logprob for each in sorted(own.alternatives, key=lambda each: each.id)]
            for own in scores_of(events)
        ]
    )


def plan_of(folder, kernels, **options):
    return plan_load(
        LoadOptions(model=str(folder), model_dir=folder.parent, kernels=kernels, threads=1, **options)
    )


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def build(case):
        model_type, text = VARIANTS.get(case, (case, None))
        return build_seer(tmp_path_factory.mktemp(case), model_type, text=text)

    return build


@pytest.fixture(scope="module")
def model_of(folder_of):
    @cache
    def load(case, kernels="cpu", max_rows=None, sequences=4):
        return load_model(plan_of(folder_of(case), kernels), max_rows=max_rows, sequences=sequences)

    return load


class Watched:
    """A tower that counts its work, and encodes only while it is `open`."""

    def __init__(self, tower):
        self._tower, self.views, self.encodings, self.error = tower, 0, 0, None
        self.open, self.entered = threading.Event(), threading.Event()
        self.open.set()

    def __getattr__(self, name):
        return getattr(self._tower, name)

    def view(self, image):
        self.views += 1
        return self._tower.view(image)

    def encode(self, view, cancelled):
        self.entered.set()
        assert self.open.wait(60)
        if self.error:
            raise self.error
        encoded = self._tower.encode(view, cancelled)
        self.encodings += 1
        return encoded


def engine_of(model, **options):
    tower = Watched(model.tower)
    return Engine(model.runner, model.tokenizer, tower=tower, **options), tower


def in_stages(model, folder):
    plan = plan_of(folder, "cpu")
    lazy, backend = open_model(plan.model, plan.model_dirs), CpuBackend(threads=1)
    stages = [(backend, layers) for layers in (range(0), *lazy.spec.layer_groups)]
    return replace(model, runner=OffloadRunner(lazy, stages, model.runner.limits))


def error_against_transformers(folder, model):
    """Of four tokens of a reply about two pictures."""
    reference = reference_model(folder)
    engine, form = engine_of(model)[0], FORMS[SEERS[reference.config.model_type][0]]
    text = f"<s><|im_start|>user\nLook:{form} and then.{form} Which is it?<|im_end|>\n<|im_start|>assistant\n"
    inputs, events = reference_inputs(folder, text, IMAGES[:2]), run(engine, ask(BOTH))
    assert list(engine.render(ask(BOTH)).tokens) == inputs["input_ids"][0].tolist()
    reply = torch.tensor([[each.id for each in scores_of(events)[:-1]]])
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], reply * (name == "input_ids")], 1)
    if reference.config.model_type == "gemma4_unified":
        # Its forward pass alone looks both ways in every layer, unlike these masks and llama.cpp.
        rows, kinds = torch.zeros(*inputs["input_ids"].shape, 1), inputs["mm_token_type_ids"]
        masks = reference.create_masks_for_generate(reference.config, rows, None, None, None, kinds)
        inputs["attention_mask"] = masks
    expected, actual = reference(**inputs).logits[0, -4:], logprobs_of(events)
    expected = expected[:, : actual.shape[1]]  # a GGUF may lack the vocabulary's padding
    return logit_error(actual - actual.mean(1, True), expected - expected.mean(1, True))


@pytest.mark.slow
@pytest.mark.parametrize("case", [*(each for each in SEERS if each != "smolvlm"), *VARIANTS])
def test_a_reply_about_two_pictures_has_transformers_logits(folder_of, model_of, case):
    assert error_against_transformers(folder_of(case), model_of(case, "reference", max_rows=80)) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4", "qwen3_vl"])
def test_the_cpu_kernels_have_them_too(folder_of, model_of, case):
    assert error_against_transformers(folder_of(case), model_of(case)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("case", ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_company_chunks_preemption_and_guesses_change_no_bit(model_of, case):
    messages = [
        BOTH,
        about(FIRST),
        Message("user", "Hello there!"),
        about(LIKE_FIRST),
        about(TALL, "Which? " * 12),
    ]
    requests = [ask(message, tokens=130) for message in messages]
    requests = [replace(each, logprobs=0) for each in requests]
    plain = engine_of(model_of(case), reuse_prefixes=False)[0]
    alone = [scores_of(run(plain, request)) for request in requests]

    crowded = engine_of(model_of(case, max_rows=75, sequences=1), speculate=3)[0]
    for request_id, request in enumerate(requests):
        crowded.submit(request_id, request)
    events = drain(crowded)
    assert crowded.take_activity().preemptions or case == "qwen3_5"  # which has slots for fewer at once
    assert [scores_of(events[index]) for index in range(len(requests))] == alone
    assert scores_of(run(crowded, requests[0])) == alone[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_whole_pictures_get_their_turn_among_few_window_pages(folder_of, model_of, seed):
    whole, plan, draw = model_of("gemma4"), plan_of(folder_of("gemma4"), "cpu"), random.Random(seed)
    limits = Limits(128, 512, 40, window_pages=4 + 2 * (2 + seed % 2))  # a step's, and two or three windows
    runner = open_model(plan.model, plan.model_dirs).runner(CpuBackend(threads=1), limits)
    tight, plain = engine_of(replace(whole, runner=runner))[0], engine_of(whole)[0]
    requests = []
    for index in range(6):
        text = f"{index} " * draw.randrange(20)
        places = sorted(draw.randrange(len(text) + 1) for _ in range(draw.randrange(4)))
        pictures = tuple(Picture(draw.choice([FIRST, TALL, LIKE_FIRST]), at) for at in places)
        requests.append(ask(Message("user", text, pictures=pictures), tokens=draw.randrange(1, 9)))
        tight.submit(index, requests[-1])
    events = drain(tight)
    assert [scores_of(events[index]) for index in range(6)] == [
        scores_of(run(plain, each)) for each in requests
    ]


@pytest.mark.slow
def test_a_draft_model_that_is_shown_no_picture_changes_no_bit(model_of):
    model, request = model_of("qwen3_vl"), ask(BOTH, tokens=20)
    draft = model_of("qwen3_vl", sequences=1).runner
    draft.weight_bytes, forward, steps = 0, draft.forward, []  # so that it is always worth asking
    draft.forward = lambda batch: steps.append(batch) or forward(batch)
    guessed = run(engine_of(model, speculate=3, draft=draft)[0], request)
    assert steps
    assert scores_of(guessed) == scores_of(run(engine_of(model)[0], request))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4-E2B", "qwen3_vl"])
def test_stages_on_several_devices_change_no_bit(folder_of, model_of, case):
    staged = in_stages(whole := model_of(case), folder_of(case))
    assert scores_of(run(engine_of(staged)[0], ask(BOTH))) == scores_of(run(engine_of(whole)[0], ask(BOTH)))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["idefics3", "gemma4", "qwen3_5"])
def test_a_later_turn_runs_neither_tower_nor_processor(model_of, case):
    engine, tower = engine_of(model_of(case))
    earlier = run(engine, ask(BOTH))[-1].timings.prompt_n
    turn = ask(BOTH, Message("assistant", "A dog."), Message("user", "And the other?"))
    later = run(engine, turn)
    assert later[-1].timings.cache_n > earlier - 64
    assert (
        run(engine, ask(replace(BOTH, content="Look: and then. Any fox?")))[-1].timings.cache_n > earlier - 96
    )
    assert (tower.views, tower.encodings) == (2, 2)
    assert scores_of(later) == scores_of(run(engine_of(model_of(case))[0], turn))


@pytest.fixture
def seer(model_of):
    return engine_of(model_of("idefics3"))


def test_two_pictures_of_one_size_share_no_page(seer):
    engine, _ = seer
    first, other, again = (run(engine, ask(about(data))) for data in (FIRST, LIKE_FIRST, FIRST))
    assert other[-1].timings.prompt_n == first[-1].timings.prompt_n
    assert other[-1].timings.cache_n == 0 < again[-1].timings.cache_n
    assert scores_of(again) == scores_of(first) != scores_of(other)
    by_ids = Request(tuple(engine.render(ask(about(FIRST))).tokens), 1)
    assert run(engine, by_ids)[-1].timings.cache_n == 0


def test_choices_share_one_encoding(seer):
    engine, tower = seer
    engine.submit(0, replace(ask(about(FIRST)), n=3))
    assert len(drain(engine)) == 3
    assert (tower.views, tower.encodings) == (1, 1)


def test_what_was_dropped_for_room_is_made_again(model_of, monkeypatch):
    expected = scores_of(run(engine_of(model_of("idefics3"))[0], ask(BOTH)))
    monkeypatch.setattr(encoder, "KEPT_BYTES", 0)
    monkeypatch.setattr(sight, "VIEW_BYTES", 0)
    engine, tower = engine_of(model_of("idefics3"), reuse_prefixes=False)
    assert [scores_of(run(engine, ask(BOTH))) for _ in range(2)] == [expected] * 2
    assert (tower.views, tower.encodings) == (4, 3)


def test_other_streams_go_on_while_a_picture_is_encoded_and_it_can_be_cancelled(seer):
    engine, tower = seer
    tower.open.clear()
    engine.submit(0, ask(BOTH))
    engine.submit(1, ask(Message("user", "Hello"), tokens=5))
    events = [each for _ in range(8) for each in engine.step()]
    assert [(own, type(event)) for own, event in events] == [(1, Delta)] * 5 + [(1, Finished)]
    assert tower.entered.wait(60)
    assert engine.cancel(0)[-1].reason == "cancelled"
    assert not engine.busy
    assert engine.pool.used_pages == 0
    tower.open.set()
    assert len(scores_of(run(engine, ask(about(FIRST))))) == 4
    assert tower.encodings == 1  # neither of the cancelled request's was finished


def test_a_tower_that_fails_ends_only_its_request(seer):
    engine, tower = seer
    tower.error = MemoryError()
    engine.submit(0, ask(BOTH))
    engine.submit(1, ask(Message("user", "Hello")))
    events = drain(engine)
    assert isinstance(events[0][-1], GenerationError)
    assert "could not be encoded: MemoryError" in str(events[0][-1])
    assert events[1][-1].reason == "length"
    tower.error = None
    assert run(engine, ask(BOTH))[-1].reason == "length"


def test_a_file_that_is_replaced_before_the_first_picture_is_not_read(tmp_path):
    folder, other = build_seer(tmp_path / "seer"), build_seer(tmp_path / "other", seed=1)
    early, late = (engine_of(load_model(plan_of(folder, "cpu")))[0] for _ in range(2))
    (folder / "model.safetensors").chmod(0o600)  # which changes no weight
    assert run(early, ask(about(FIRST)))[-1].reason == "length"
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert run(early, ask(about(TALL)))[-1].reason == "length"
    assert "model.safetensors has changed since the model was loaded" in str(run(late, ask(about(TALL)))[-1])
    assert run(late, ask(Message("user", "Hello")))[-1].reason == "length"


@pytest.mark.parametrize(
    ("data", "cause"), [(b"GIF", "is no PNG"), (FIRST[:-200], "is damaged")], ids=["other", "cut"]
)
def test_a_broken_picture_is_refused_before_any_step(seer, data, cause):
    with pytest.raises(RequestError, match=cause):
        seer[0].submit(0, ask(about(data)))


def test_a_broken_picture_that_is_optional_is_left_out_with_a_warning(seer):
    engine, cut = seer[0], Picture(FIRST[:-200], optional=True)
    earlier = Message("user", "Look", pictures=(cut,))
    prompt = engine.render(ask(earlier, Message("assistant", "Yes"), about(TALL)))
    assert "[image left out: it could not be read]Look" in prompt.text and prompt.text.count("<image>") == 1
    assert prompt.warnings == ("A picture was left out: The picture is damaged: image file is truncated",)
    assert run(engine, ask(earlier))[-1].reason == "length"
    with pytest.raises(RequestError, match="is damaged"):
        engine.submit(0, ask(earlier, Message("assistant", "Yes"), about(cut.data)))


@pytest.mark.slow
def test_an_adapter_reads_pictures_as_its_merged_model_does_also_in_stages(folder_of, model_of, tmp_path):
    from peft import LoraConfig, get_peft_model

    folder, whole = folder_of("qwen3_vl"), model_of("qwen3_vl")
    config = LoraConfig(r=4, target_modules=r".*language_model.*_proj", init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        adapted = get_peft_model(reference_model(folder), config)
    adapted.save_pretrained(tmp_path / "lora")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(folder, tmp_path / "merged"))
    request = ask(BOTH, tokens=1)
    expected = logprobs_of(run(engine_of(load_model(plan_of(tmp_path / "merged", "cpu")))[0], request))
    for model in (whole, in_stages(whole, folder)):
        engine = engine_of(model, adapters=model.adapters)[0]
        assert (logprobs_of(run(engine, request)) - expected).abs().max() > 0.2
        events = run(engine, replace(request, adapter=LocalAdapter("lora", tmp_path / "lora")))
        assert (logprobs_of(events) - expected).abs().max() < 0.02


def test_far_too_many_pictures_are_refused_before_all_are_decoded(seer):
    engine, tower = seer
    pictures = tuple(Picture(png(picture(20, 20, seed))) for seed in range(40))
    with pytest.raises(PromptTooLong):
        engine.submit(0, replace(ask(Message("user", "", pictures=pictures)), context_limit=100))
    assert tower.views < 10


def test_old_turns_are_dropped_with_their_pictures(seer):
    engine, tower = seer
    turns = BOTH, Message("assistant", "A dog."), about(LIKE_FIRST)
    assert (
        engine.submit(0, replace(ask(*turns, drop_old_turns=True), context_limit=128)).dropped_messages == 2
    )
    assert scores_of(drain(engine)[0]) == scores_of(run(engine, ask(about(LIKE_FIRST))))
    assert tower.encodings == 1


@pytest.mark.slow
def test_a_picture_that_must_be_whole_and_is_larger_than_a_step_is_refused(model_of):
    with pytest.raises(RequestError, match="in one step, which holds 40"):
        engine_of(model_of("gemma4", max_rows=40))[0].submit(0, ask(BOTH))


USERS_ALONE = (
    "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif message.role == 'user' %}(<|vision_start|><|image_pad|><|vision_end|>){% endif %}{% endfor %}"
    "{% endif %};{% endfor %}"
)


@pytest.mark.parametrize(
    ("chat", "asked"),
    [
        ({}, "a{}b"),
        ({"template": CHATML}, "a{}b"),
        ({"transcript": True}, "a{}b"),
        ({"template": USERS_ALONE}, "a({})b"),
    ],
    ids=["parts", "text", "transcript", "parts for users"],
)
def test_pictures_stand_in_their_places_whatever_the_template(model_of, chat, asked):
    model, form = model_of("qwen3_vl"), FORMS["qwen3"]
    call = Message("assistant", "", (ToolCall("call00001", "look", "{}"),))
    result = Message("tool", "cd <|image_pad|>", tool_call_id="call00001", pictures=(Picture(TALL, 1),))
    request = ask(Message("user", "ab", pictures=(Picture(FIRST, 1),)), call, result, **chat)
    [generation] = engine_of(model)[0].prepare(0, request)
    prompt, pad = generation.prompt, model.tokenizer.backend.token_to_id("<|image_pad|>")
    assert asked.format(form) in prompt.text
    assert f"c{form}d" in prompt.text.replace("(", "").replace(")", "")
    assert [each.data for each in prompt.pictures.placed] == [FIRST, TALL]
    rows = [position for each in prompt.pictures.placed for position in each.positions]
    assert rows == [position for position, token in enumerate(prompt.tokens) if token == pad]


def test_a_template_that_would_lose_a_picture_is_refused(seer):
    with pytest.raises(RequestError, match="leaves out a message that has a picture"):
        seer[0].submit(
            0,
            ask(
                about(FIRST),
                Message("assistant", "A"),
                Message("user", "B"),
                template="{{ messages[-1].content }}",
            ),
        )
