"""The two usual calibration sets, from the Hugging Face Hub. HF_TOKEN and HF_ENDPOINT apply."""

import json
import logging
import os
import zlib

from huggingface_hub import hf_hub_url

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.hub import http as hub_http

logger = logging.getLogger(__name__)

MOST_BYTES = 16 << 20  # all of WikiText-2, and the first twentieth of C4's first shard


def fetch_corpus(name: str) -> str:
    """Training text of `wikitext2` or `c4`."""
    logger.info("Downloading %s", name)
    try:
        return _wikitext2() if name == "wikitext2" else _c4()
    except Exception as error:  # transports and decoders share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HalfbyteError(
            f"could not get {name} from Hugging Face ({reason}); "
            "give --calibration a file, or drop it and the model writes its own text"
        ) from error


def _wikitext2() -> str:
    from pyarrow import BufferReader, parquet

    data = _start_of("Salesforce/wikitext", "wikitext-2-raw-v1/train-00000-of-00001.parquet")
    return "".join(parquet.ParquetFile(BufferReader(data)).read(["text"])["text"].to_pylist())


def _c4() -> str:
    data = _start_of("allenai/c4", "en/c4-train.00000-of-01024.json.gz")
    lines = zlib.decompressobj(wbits=31).decompress(data, 4 * MOST_BYTES).split(b"\n")
    return "\n\n".join(json.loads(line)["text"] for line in lines[:-1])  # the last line is cut off


def _start_of(dataset: str, path: str) -> bytes:
    url = hf_hub_url(dataset, path, repo_type="dataset", endpoint=os.environ.get("HF_ENDPOINT"))

    def request() -> bytes:
        data = bytearray()
        with hub_http.stream(url) as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= MOST_BYTES:
                    break
        return bytes(data[:MOST_BYTES])

    return hub_http.with_retries(request, reconnect=True)
