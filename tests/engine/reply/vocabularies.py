"""Vocabularies for any template. The usual one is byte-level, with the tokens that its model would have."""

import re
from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

BAR, LOW = "\uff5c", "\u2581"
SPECIAL = re.compile(
    rf"<[|{BAR}][\w:{LOW}\"]+[|{BAR}]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{{4,}}\]|<SPECIAL_\d+>|<(?:start|end|beginning)_of_\w+>"
    r"|\]<\]minimax\[>\[|\[e~\[|\]~b\]|<sep>|</assistant>|<seed:[be]os>|<\|ifm\|\w+\|>"
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|seed:think|mm:think)>")
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
ENDS = (
    *(
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|return|>",
        "<|call|>",
        "<|calls|>",
        "<|eot|>",
        "<|role_end|>",
    ),
    *("<|END_OF_TURN_TOKEN|>", "<|end_of_text|>", "<|end_of_msg|>", "<|content_model_end_sampling|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<seed:eos>", "[e~[", "<SPECIAL_12>", "<|ifm|im_end|>"),
    *("<end_of_sentence>", f"<{BAR}end{LOW}of{LOW}sentence{BAR}>", "<|observation|>", "</s>"),
    *("<sep>", "</assistant>"),
)


@cache
def tokenizer_for(template, extra=()):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    harmony = ["<|constrain|>"] * ("<|channel|>" in template)
    backend.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(template), *harmony, *extra}))
    backend.add_tokens(sorted(set(ADDED.findall(template))))
    ends = {backend.token_to_id(each) for each in ENDS} - {None}
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(backend, named_tokens=named, adds_bos=False, eos_ids=ends, chat_template=template)


def of_words(template, pieces, marks):
    words = dict.fromkeys(["<unk>", *'"]}', *pieces])
    ids = {word.replace(" ", "▁"): index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return with_marks(backend, template, marks)


def of_added_tokens(template, pieces, marks):
    backend = tokenizers.Tokenizer(tokenizer_for(template).backend.model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_tokens(pieces)
    return with_marks(backend, template, marks)


def with_marks(backend, template, marks):
    backend.add_special_tokens(["</s>", "<|im_start|>", "<|im_end|>", *TAGS * (marks == "special")])
    backend.add_tokens([*TAGS * (marks == "added")])
    ends = map(backend.token_to_id, ("</s>", "<|im_end|>"))
    return Tokenizer(backend, named_tokens={}, adds_bos=False, eos_ids=ends, chat_template=template)
