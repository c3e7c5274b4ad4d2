"""The real worker around a stand-in model, so that it starts without importing torch."""

import time
from pathlib import Path
from types import SimpleNamespace

from halfbyte.loaders.errors import LoadError
from halfbyte.modules.engine.cache.disk.folder import ModelFolder
from halfbyte.modules.engine.cache.disk.store import DiskStore
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.process import wire, worker
from tests.engine.fakes import ByteTokenizer, PagedRunner


class SlowRunner(PagedRunner):
    def forward(self, batch):
        time.sleep(0.001)
        while batch.tokens.tolist() == list(b"spin"):
            pass
        return super().forward(batch)


class SlowTokenizer(ByteTokenizer):
    def encode(self, text, add_bos=True):
        time.sleep(1000 if text.startswith("slow") else 0)
        return super().encode(text)


class SlowFolder(ModelFolder):
    def add(self, *entry):
        time.sleep(0.02)
        return super().add(*entry)


def load(options, channel):
    if options.model == "absent":
        raise LoadError("no model 'absent'")
    channel.send(wire.Loaded(SimpleNamespace(name=options.model, task="generate")))
    decoder = SlowRunner(max_positions=2**17, pages=2**12, vocab_size=259)
    folder = (cache := options.prompt_cache) and SlowFolder(cache.folder, cache.limit_bytes, Path(__file__))
    disk = folder and DiskStore(folder, decoder.transfer(), options.model)
    return Engine(decoder, SlowTokenizer(), name=options.model, disk=disk)


if __name__ == "__main__":
    worker._load = load
    worker.main()
