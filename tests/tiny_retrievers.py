"""Tiny random embedders and rerankers, written by transformers, and what transformers makes of texts.

folder = build_embedder(tmp_path / "embedder")
vectors = expected_vectors(folder, ["a text"])
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from halfbyte.loaders.sources.locate import locate_model
from halfbyte.modules.engine.embedding.core import EmbeddingEngine
from halfbyte.modules.engine.embedding.request import EmbedRequest
from halfbyte.modules.model.embedding.load import load_retriever
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.tiny_models import CORPUS, randomize

WIDTH, POSITIONS = 64, 128
SIZES = {
    "vocab_size": 384,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
}
ROBERTA = {"type_vocab_size": 1, "max_position_embeddings": POSITIONS + 2}
DEFAULTS = {
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 1024},
}
LETTERS = [chr(code) for code in range(33, 127)]
QUERY = "Which dog is lazy?"
DOCUMENTS = ["The quick brown fox", "jumps over the lazy dog, twice! " * 3, "a"]
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def build_embedder(folder, model_type="bert", *, modules=("Pooling", "Normalize"), pooling=None, **config):
    """`model_type` is bert, roberta, xlm-roberta or qwen3. `pooling` is the Pooling module's config."""
    _write_model(folder, "AutoModel", model_type, config)
    usual = {"pooling_mode_lasttoken" if model_type == "qwen3" else "pooling_mode_mean_tokens": True}
    write_modules(folder, modules, Pooling={"word_embedding_dimension": WIDTH, **(pooling or usual)})
    return folder


def build_reranker(folder, model_type="bert", *, classifier=True, **config):
    """Without a `classifier`, a Qwen3 model is a reranker only if its folder is named Qwen3-Reranker."""
    kind = "AutoModelForSequenceClassification" if classifier else "AutoModelForCausalLM"
    return _write_model(folder, kind, model_type, {"num_labels": 1, **config})


def write_modules(folder, kinds, **configs):
    """modules.json for a Transformer and these modules, and the configs of some, by kind."""
    paths = {"Transformer": "", **{kind: f"{place}_{kind}" for place, kind in enumerate(kinds, 1)}}
    entries = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    for kind in configs.keys() & paths.keys():
        (folder / paths[kind]).mkdir(exist_ok=True)
        (folder / paths[kind] / "config.json").write_text(json.dumps(configs[kind]))


def _write_model(folder, kind, model_type, config):
    import transformers

    values = {**SIZES, **DEFAULTS.get(model_type, {}), **config}
    with torch.random.fork_rng():
        model = getattr(transformers, kind).from_config(
            transformers.AutoConfig.for_model(model_type, **values)
        )
    randomize(model).half().save_pretrained(folder)
    tokenizer, named = {"bert": _word_pieces, "qwen3": _qwen}.get(model_type, _roberta)(model_type)
    # As MiniLM's does, it keeps the settings of its last use, which are not the model's.
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _words():
    return sorted({word.strip(",.!?") for line in CORPUS for word in line.lower().split()} - set(LETTERS))


def _word_pieces(_):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *LETTERS, *(f"##{letter}" for letter in LETTERS), *_words()]
    tokenizer = Tokenizer(models.WordPiece({text: id_ for id_, text in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer, {f"{text[1:-1].lower()}_token": text for text in special}


def _roberta(model_type):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type == "roberta":
        tokenizer = _bytes(special)
    else:
        pieces = [
            (text, -1.0 - id_ / 64) for id_, text in enumerate(["▁", *(f"▁{w}" for w in _words()), *LETTERS])
        ]
        tokenizer = Tokenizer(models.Unigram([*((text, 0.0) for text in special), *pieces], 3))
        tokenizer.add_special_tokens(special)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return tokenizer, dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), special, strict=True))


def _qwen(_):
    tokenizer = _bytes(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.post_processor = None
    return tokenizer, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def _bytes(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=360, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def encode(folder, *texts, max_length=None):
    """A text or a pair, by the folder's own tokenizer."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length or 10**6)
    return tokenizer.encode(*texts)


@torch.no_grad()
def expected_states(folder, texts, max_length=None):
    """For each text, [tokens, WIDTH]."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    rows = [encode(folder, text, max_length=max_length).ids for text in texts]
    return [model(torch.tensor([ids])).last_hidden_state[0] for ids in rows]


def expected_vectors(folder, texts, max_length=None):
    """Those of an encoder with the usual modules."""
    means = torch.stack([states.mean(0) for states in expected_states(folder, texts, max_length)])
    return torch.nn.functional.normalize(means).numpy()


@torch.no_grad()
def expected_logits(folder, query, documents):
    """Those of an encoder, [documents, labels]."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    pairs = (encode(folder, query, document, max_length=POSITIONS) for document in documents)
    rows = [
        model(torch.tensor([one.ids]), token_type_ids=torch.tensor([one.type_ids])).logits for one in pairs
    ]
    return torch.cat(rows).numpy()


def expected_qwen_vectors(folder, texts):
    states = expected_states(folder, [f"{text}<|endoftext|>" for text in texts])
    return torch.nn.functional.normalize(torch.stack([each[-1] for each in states])).numpy()


@torch.no_grad()
def expected_qwen_logits(folder, query, documents, instruction=QWEN_INSTRUCTION):
    """A classifier's, or else how far the logit of yes exceeds that of no."""
    import transformers

    (kind,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    prompts = (encode(folder, QWEN_PROMPT.format(instruction, query, text)).ids for text in documents)
    logits = [model(torch.tensor([ids])).logits[0] for ids in prompts]
    if kind != "Qwen3ForCausalLM":
        return torch.cat(logits).numpy()
    yes, no = encode(folder, "yesno").ids
    return torch.stack([rows[-1, yes] - rows[-1, no] for rows in logits]).numpy()


def load_retrieving(path, kernels="reference", **options):
    plan = plan_load(LoadOptions(model=str(path), model_dir=path.parent, kernels=kernels, **options))
    return load_retriever(plan, locate_model(str(path), plan.model_dirs))


def answer(model, request):
    """The Embeddings or the Ranking, from an engine in this process."""
    engine = EmbeddingEngine(model)
    engine.admit((engine.embed if isinstance(request, EmbedRequest) else engine.rerank)(0, request))
    while not (events := engine.step()):
        pass
    return events[0][1]
