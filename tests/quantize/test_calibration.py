import gzip
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest
import torch

from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.progress import silent
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.quantize.text import corpora, own_text
from halfbyte.modules.quantize.text.calibration import spread_windows, text_of_records
from tests.quantize.conftest import contents, quantize
from tests.tiny_models import BOS_ID, CORPUS, load, logits_of

WIKITEXT = "/datasets/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1/train-00000-of-00001.parquet"
C4 = "/datasets/allenai/c4/resolve/main/en/c4-train.00000-of-01024.json.gz"
DOCUMENTS = [f"{index} {CORPUS[index % 4]} é\u2028" for index in range(3000)]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return load_tokenizer(llama)


class RedirectingHub(BaseHTTPRequestHandler):
    """As the Hub does, it sends each download on to another address."""

    def do_GET(self):
        body = self.server.files.get(self.path.removeprefix("/cdn"))
        is_moved = body and not self.path.startswith("/cdn")
        self.send_response(302 if is_moved else 200 if body else 404)
        self.send_header("Location", f"/cdn{self.path}")
        self.end_headers()
        self.wfile.write(body if body and not is_moved else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_files(monkeypatch):
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), table)
    with ThreadingHTTPServer(("127.0.0.1", 0), RedirectingHub) as server:
        server.files = {WIKITEXT: table.getvalue(), C4: gzip.compress(JSON_LINES.encode())}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server.files
        server.shutdown()


def test_the_same_text_gives_the_same_model_from_any_source(llama, tmp_path, hub_files):
    (tmp_path / "plain.txt").write_text("\n\n".join(DOCUMENTS), "utf-16", newline="\r\n")
    (tmp_path / "records.JSONL").write_text(JSON_LINES, "utf-8-sig", newline="\r\n")
    results = []
    for source in ("c4", tmp_path / "plain.txt", tmp_path / "records.JSONL"):
        assert quantize(llama, tmp_path / "out", "--calibration", source, "--force") == 0
        results.append(contents(tmp_path / "out"))
    assert results[0] == results[1] == results[2]


def test_wikitext2_is_read_whole_and_c4_from_its_start(hub_files, monkeypatch):
    assert corpora.fetch_corpus("wikitext2") == "".join(DOCUMENTS)
    monkeypatch.setattr(corpora, "MOST_BYTES", 2000)
    start = corpora.fetch_corpus("c4").split("\n\n")
    assert 10 < len(start) < len(DOCUMENTS)
    assert start == DOCUMENTS[: len(start)]


@pytest.mark.parametrize("name", ["wikitext2", "c4"])
@pytest.mark.parametrize("body", [None, b"<html>Sign in to this network</html>"])
def test_a_failed_download_names_the_way_out(hub_files, name, body):
    hub_files.update({WIKITEXT: body, C4: body})
    with pytest.raises(HalfbyteError, match=f"could not get {name}.*give --calibration a file"):
        corpora.fetch_corpus(name)


def test_records_may_be_strings_texts_or_chats(tokenizer):
    records = ["one", {"text": "two", "url": 1}, {"messages": [{"role": "user", "content": "three"}]}]
    expected = "one\n\ntwo\n\n<s><|im_start|>user\nthree<|im_end|>\n"
    assert text_of_records("\n\n".join(map(json.dumps, records)), "f", tokenizer) == expected
    assert text_of_records(json.dumps(records, indent=2), "f", tokenizer) == expected


def test_a_template_that_prints_the_date_gives_the_same_text_every_day(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ strftime_now('%d %B %Y') }}")
    record = {"messages": [{"role": "user", "content": "three"}]}
    assert text_of_records(json.dumps(record), "f", tokenizer) == "31 December 2026"


@pytest.mark.parametrize(
    "line", ['{"text": "cut', '{"body": "x"}', '{"text": null}', '{"messages": [1]}', "7"]
)
def test_a_bad_record_is_named_by_line(tokenizer, line):
    with pytest.raises(HalfbyteError, match="f, line 3: "):
        text_of_records(f'{{"text": "fine"}}\n\n{line}\n', "f", tokenizer)


@pytest.mark.parametrize("repeats", [40, 4000])
def test_windows_come_from_all_over_the_text(tokenizer, repeats):
    windows = spread_windows(tokenizer, "fox " * repeats + "dog " * repeats, "f", 4, 16)
    assert windows.shape == (4, 16)
    assert (windows[:, 0] == BOS_ID).all()
    assert "fox" in tokenizer.decode(windows[0].tolist())
    assert "fox" not in tokenizer.decode(windows[-1].tolist())


def test_a_short_text_is_used_with_a_warning_and_a_tiny_one_refused(tokenizer, caplog):
    text = " ".join(CORPUS)
    assert spread_windows(tokenizer, text, "f", 8, 512).tolist() == [tokenizer.encode(text)]
    assert "more text gives a better model" in caplog.text
    with pytest.raises(HalfbyteError, match="give a longer text"):
        spread_windows(tokenizer, "", "f", 8, 512)


def test_own_text_is_sampled_from_the_model(llama, tokenizer, monkeypatch):
    def write():
        return own_text.write_windows(
            open_native_checkpoint(llama), tokenizer, choose_backend(), 6, 70, silent
        )

    windows = write()
    assert tokenizer.decode(windows[1].tolist()).startswith("<s><|im_start|>user\n")
    assert len(windows[:, 40].unique()) > 3
    # A sample's mean surprise is the entropy. Random or greedy tokens would be about 0.8 and 2 away.
    model = load(llama)
    logs = torch.stack([logits_of(model, window)[35:-1] for window in windows.tolist()]).log_softmax(-1)
    surprise, entropy = -logs.gather(2, windows[:, 36:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert abs(surprise - entropy) < 0.2
    monkeypatch.setattr(own_text, "MOST_STREAMS", 4)
    assert torch.equal(write(), windows)
