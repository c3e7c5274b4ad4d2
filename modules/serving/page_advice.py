"""Rewords an error's advice for the page, which has fields and buttons where a command has flags."""

import re

# The flags that *Load with options* has a field for.
FIELDS = {
    "--gptq-bits": "Precision",
    "--groupsize": "Group size",
    "--gptq-model-type": "Family",
    "--ctx-size": "Context size",
    "--threads": "Threads",
    "--cpu-moe": "Keep experts off the GPU",
}
# Patterns and their replacements, applied in order. A test holds them to the messages in the source.
PHRASES = (
    (r"drop the flag,", "leave Precision as stored and Group size automatic,"),
    (r"add --gptq-bits 4", "set Precision to 4-bit"),
    (r"give --gptq-model-type,", "set Family to"),
    (r"drop --gptq-model-type", "leave Family blank"),
    (r"(raise|lower|or) --ctx-size", r"\1 Context size in the Models tab"),
    (r"With --kv-bits 8", "With KV cache set to 8-bit in the Models tab,"),
    (r"load one, or start with --model", "load one in the Models tab"),
    (r"add --tokenizer with [^,]*, folder or id, or copy its", "copy the original model's"),
    (r"add --tokenizer with [^,]*, folder or id", "use the original model"),
    (r"run the same command", "press Download"),
    (r"set HF_TOKEN", "start the server with HF_TOKEN set"),
    (r" or give another --model-dir", ", as by deleting a model"),
    (r"--branch", "branch"),
    (r", or (replace it with `download --force`|add --force to replace it)", ""),
    (r"[,;]?( or)? give (another --out|--out a new folder inside it)", ""),
    (r"which --to (\w+) would", r"which converting to \1 would"),
    (r"convert it --to", "convert it to"),
    (r"add --dtype fp32", "keep it as it is"),
    (r"try again with fewer --processes", "close other programs and try again"),
    (r"run `quantize --format marlin` on the unquantized one", "quantize the unquantized one as Marlin"),
    (r"run `quantize --format gguf` on the unquantized model", "fit the unquantized model as a GGUF"),
    (r"add --dtype fp16 to write (it as )?floats", "convert it to Float"),
    (r"give --target-bits \S+ or more", "give it more memory"),
    (r"drop --format marlin", "write it as GPTQ"),
    (r"`halfbyte quantize --no-sym --target-bits N`", "Write a GGUF, under Quantize,"),
    (r"(the )?`(halfbyte )?quantize`( command)?", "Quantize"),
    (r"`convert`", "Convert"),
    (r"give --calibration a file, or drop it and .*", "set Calibration text to the built-in one"),
    (r"give --calibration FILE, wikitext2 or c4", "set Calibration text to WikiText-2 or C4"),
    (r"give a longer text, or drop --calibration", "choose another Calibration text"),
    (r"add --cpu to go on without it", "close other programs that use it, and press Quantize to go on"),
    (r" or lower --windows", ""),
)
FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z-]*")


def for_page(message: str) -> str:
    """The message in the page's words. A flag that the page has nothing for is explained."""
    for pattern, replacement in PHRASES:
        message = re.sub(pattern, replacement, message)
    message = FLAG.sub(lambda flag: FIELDS.get(flag[0], flag[0]), message)
    if flags := dict.fromkeys(FLAG.findall(message)):
        return f"{message.rstrip('.')}. Whoever starts the server sets {' and '.join(flags)}."
    return message
