"""The splitting rules that `tokenizer.ggml.pre` names. A file holds only the name."""

from dataclasses import dataclass, replace
from types import MappingProxyType


@dataclass(frozen=True, slots=True)
class Rule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left; merges stay inside a piece
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # unless the file says
    byte_level: bool = True  # otherwise tokens are plain text, with ▁ for a space


SUFFIX = "'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BLOOM_WORDS = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# Letters that have a case, less the alphabets that DeepSeek's first models leave out of their list.
CASED = (
    r"\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]"
)


def _llama3(
    *,
    word: str = r"\p{L}+",
    number: str = DIGITS,
    signs: str = rf"{SIGNS}[\r\n]*",
    blanks: str = BLANKS,
) -> str:
    """Llama 3's pattern, of which many others change one part."""
    return f"{SUFFIX}|{LEAD}{word}|{number}|{signs}|{blanks}"


def _by_case(*, suffix: str = f"(?:{SUFFIX})?", rest: str) -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a word."""
    return f"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}|{rest}|{BLANKS}"


def _deepseek3(ends: str) -> str:
    return r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+" + ends


def _kimi() -> str:
    upper, lower = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (UPPER, LOWER))
    words = f"{LEAD}{upper}*{lower}+(?:{SUFFIX})?|{LEAD}{upper}+{lower}*(?:{SUFFIX})?"
    return rf"\p{{Han}}+|{words}|{DIGITS}|{SIGNS}[\r\n]*|{BLANKS}"


PATH_SIGNS = rf"{SIGNS}[\r\n/]*"
LLAMA3 = Rule((_llama3(),))
QWEN2 = Rule((_llama3(number=DIGIT),))
GPT4O = Rule((_by_case(rest=f"{DIGITS}|{PATH_SIGNS}"),))
LINES = Rule((r"\n+",), byte_level=False)
LINE_BLANKS = r"\s*[\r\n]|\s+(?!\S)|\s+"

_NAMES = {
    "default": Rule((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Rule((GPT2_WORDS,)),
    "roberta-bpe": Rule((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rule((DIGIT, GPT2_WORDS)),
    "bloom poro-chat gpt3-finnish": Rule((BLOOM_WORDS,)),
    "viking": Rule((BLOOM_WORDS, DIGIT)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": replace(
        LLAMA3, ignore_merges=True, adds_bos=True
    ),
    "glm4 glm5": replace(LLAMA3, ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": LLAMA3,
    "minicpm5": Rule((DIGITS, _llama3(number=r"\p{N}+")), ignore_merges=True),
    "k2-horizon": Rule((_llama3(word=r"[\p{L}\p{M}\u200c\u200d]+"),)),
    "qwen2 deepseek-r1-qwen": replace(QWEN2, nfc=True),
    "stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge": QWEN2,
    "qwen35": Rule(
        (_llama3(word=r"[\p{L}\p{M}]+", number=DIGIT, signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), nfc=True
    ),
    "laguna": Rule((r"\n+", *QWEN2.patterns)),
    "seed-coder": Rule((_llama3(number=DIGIT, signs=SIGNS),)),
    "bailingmoe bailingmoe2 llada-moe": Rule((_llama3(number=DIGIT, blanks=LINE_BLANKS),)),
    "exaone-moe": Rule(
        (
            _llama3(
                word=r"\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*",
                number=DIGIT,
                signs=rf"{SIGNS}[\r\n/]?",
                blanks=LINE_BLANKS,
            ),
        )
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": GPT4O,
    "inkling2": replace(GPT4O, ignore_merges=True),
    "tekken pixtral": Rule(
        (_by_case(suffix="", rest=f"{DIGIT}|{PATH_SIGNS}"),), ignore_merges=True, adds_bos=True
    ),
    "kimi-k2": Rule((_kimi(),)),
    "deepseek-llm": Rule(
        (
            r"[\r\n]",
            rf"\s?[{CASED}]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Rule(
        (DIGITS, HAN_AND_KANA, _deepseek3(rf"[\r\n]*|{BLANKS}"))
    ),
    "spark2_5": Rule((DIGITS, HAN_AND_KANA, _deepseek3(r"|[\r\n]|\s+(?!\S)|\s+"), DIGIT)),
    "gemma4": replace(LINES, adds_bos=True),
    "sarvam-moe": LINES,
}
RULES = MappingProxyType({name: rule for names, rule in _NAMES.items() for name in names.split()})
