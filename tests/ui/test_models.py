"""The Models tab leaves a way out of every failure."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.gguf_writer import from_folder
from tests.shared import shared_path
from tests.tiny_models import build_model, load
from tests.ui.driving import CONTEXT, button, open_tab, pick

pytestmark = pytest.mark.slow

# Quantize writes act-order unless it is told to write Marlin.
CHECKPOINTS = {"shuffled": "llama-actorder", "symmetric": "llama-sym-128g", "neox": "neox-float-parallel"}


@pytest.fixture(scope="module")
def models(home, scripted_model):
    """More models in the shared server's folder, for as long as these tests last."""
    models = home / "models"
    before = set(models.iterdir())
    for name, checkpoint in CHECKPOINTS.items():
        shutil.copytree(shared_path("checkpoints") / checkpoint, models / name, copy_function=shutil.copyfile)
        (models / name).chmod(0o755)
    whole = from_folder(scripted_model, "Q8_0").write(models / "whole-Q8_0.gguf")
    (models / "cut-Q8_0.gguf").write_bytes(whole.read_bytes()[:-100])
    weights = shutil.copytree(scripted_model, models / "torn") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    yield models
    for path in set(models.iterdir()) - before:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture(scope="module")
def tab(models, shared_context, server):
    """One page for all these tests, since opening it takes longer than they do."""
    with shared_context.new_page() as page:
        faults = []
        page.on("pageerror", faults.append)
        page.goto(server.url)
        open_tab(page, "Models")
        expect(row(page, "symmetric")).to_contain_text("4-bit")
        yield page
    assert faults == []
    for job in server.http.get("/ui/status").json()["jobs"]:
        server.http.post(f"/ui/jobs/{job['id']}/cancel")


def row(page, name):
    return page.get_by_role("row").filter(has=button(page, f"Load {name}"))


def job(page, title):
    return page.locator("#jobs .job").filter(has=page.get_by_text(title, exact=True))


def test_a_damaged_model_leaves_the_loaded_one_running_and_can_be_deleted(tab, server, models):
    (worker,) = (child for child in server.children() if "worker" in child.cmdline()[-1])
    damaged = {"torn": models / "torn", "cut-Q8_0": models / "cut-Q8_0.gguf"}
    for name in damaged:
        expect(row(tab, name)).to_contain_text("is truncated")
        button(tab, f"Load {name}").click()
        expect(job(tab, f"Load {name}")).to_contain_text("is truncated")
    tab.get_by_label("Context size").fill(str(CONTEXT + 1))
    button(tab, "Load with these options").click()
    expect(job(tab, "Load scripted")).to_contain_text("Context size 32769 is more than scripted takes")
    assert worker.is_running()

    expect(button(tab, "Delete scripted")).to_have_count(0)
    tab.once("dialog", lambda dialog: dialog.dismiss())
    button(tab, "Delete plain").click()
    for name, path in damaged.items():
        tab.once("dialog", lambda dialog: dialog.accept())
        button(tab, f"Delete {name}").press("Enter")
        expect(row(tab, name)).to_have_count(0)
        assert not path.exists()
    assert (models / "plain").exists()

    failures = tab.locator("#jobs [data-state=failed] b")
    expect(failures).to_have_text(["Load torn", "Load cut-Q8_0", "Load scripted"])
    button(job(tab, "Load torn"), "Dismiss").click()
    expect(failures).to_have_text(["Load cut-Q8_0", "Load scripted"])


def test_convert_offers_what_suits_the_model_and_the_keyboard_chooses(tab):
    def choose(label, name):
        field = tab.get_by_label(label)
        options = tab.locator(f"#{field.get_attribute('aria-controls')}")
        expect(options).to_have_count(0)  # the last choice's list has faded
        field.focus()
        expect(options.get_by_role("option", name=name, exact=True)).to_be_visible()
        while (active := options.locator(".active").text_content()).split()[-1] != name:
            field.press("ArrowDown")
            expect(options.locator(".active")).not_to_have_text(active)
        field.press("Enter")
        expect(field).to_have_value(name)

    for name, default, note in [
        ("symmetric", "Marlin", None),
        ("whole-Q8_0", "Float", "would have to be quantized again"),
        ("symmetric", "Marlin", None),
        ("shuffled", "Float", "act-order"),
    ]:
        choose("Model to convert", name)
        expect(tab.get_by_label("Format", exact=True)).to_have_value(default)
        expect(tab.get_by_text("Marlin cannot hold it").filter(visible=True)).to_contain_text(
            [note] if note else []
        )
    tab.get_by_label("Format", exact=True).focus()
    expect(tab.get_by_role("option")).to_have_text([re.compile("Float"), re.compile("GPTQ")])

    tab.get_by_label("Context size").fill("1")
    choose("Model to load", "plain")
    expect(tab.get_by_label("Context size")).to_have_value(str(CONTEXT))


def test_an_export_is_made_once_and_loads_with_no_flag(tab, models):
    pick(tab, "Model to convert", "neox")
    expect(tab.get_by_text("the weights are not quantized")).to_be_visible()
    tab.get_by_label("Context size").fill("77")
    pick(tab, "Format", "FasterTransformer")
    button(tab, "Convert").dblclick(delay=150)
    expect(job(tab, "Convert neox")).to_contain_text("Wrote neox-fastertransformer")
    assert tab.get_by_role("alert").count() == 0
    (export,) = models.glob("neox-*")
    assert load(export).tokenizer.encode("The fox") == load(models / "neox").tokenizer.encode("The fox")
    expect(row(tab, export.name)).to_be_visible()
    expect(tab.get_by_label("Context size")).to_have_value("77")


def test_a_model_is_fitted_in_memory_and_listed(tab, models):
    build_model(models / "tiny", max_position_embeddings=16, num_hidden_layers=1)
    open_tab(tab, "Chat")
    open_tab(tab, "Models")
    expect(row(tab, "tiny")).to_contain_text("16-bit")
    pick(tab, "Model to quantize", "tiny")
    memory, note = tab.get_by_label("Fit in this much memory"), tab.locator("#fit")
    memory.fill("0.00001")
    expect(note).to_contain_text("tiny needs at least")
    memory.fill("0.0002")
    expect(note).to_contain_text("bits a weight: a file of about")
    name = "tiny-{}bpw".format(re.search(r"allows (\S+) bits", note.text_content())[1])
    button(tab, "Write a GGUF").click()
    expect(job(tab, "Quantize tiny")).to_contain_text(f"Wrote {name}")
    expect(row(tab, name)).to_contain_text("GGUF")
