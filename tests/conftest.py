import os

import pytest
from hypothesis import settings

from halfbyte.loaders.sources.local.stores import OLLAMA_SERVICE
from halfbyte.modules.cli.flags.environment import KEY_VARIABLES
from tests.cli.scripted_model import write_scripted_model

# The same examples on every run, and no failure because the machine was busy.
settings.register_profile("halfbyte", derandomize=True, deadline=None)
settings.load_profile("halfbyte")

STORE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "LLAMA_CACHE",
    "OLLAMA_MODELS",
    "XDG_CACHE_HOME",
)


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """The released tests are never edited, so those that start servers are marked here."""
    for item in items:
        if item.nodeid.startswith("tests/released/") and "servers" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def empty_home(tmp_path_factory):
    """Keeps the models of this machine's Ollama, LM Studio and caches from every test and its processes."""
    home = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        # Compiled kernels and git's settings are still the real home's.
        for name, path in {
            "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
            "GIT_CONFIG_GLOBAL": "~/.gitconfig",
        }.items():
            patch.setenv(name, os.environ.get(name, os.path.expanduser(path)))
        for name in (*STORE_VARIABLES, *KEY_VARIABLES.values()):
            patch.delenv(name, raising=False)
        patch.setenv("HOME", str(home))
        if os.path.exists(OLLAMA_SERVICE):
            patch.setenv("OLLAMA_MODELS", str(home / ".ollama/models"))
        yield


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """The folder of a model with known replies, alone in its parent."""
    return write_scripted_model(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture
def user_home(tmp_path_factory, monkeypatch):
    """A home folder of the test's own, for it to put stores in."""
    home = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("HOME", str(home))
    if "OLLAMA_MODELS" in os.environ:
        monkeypatch.setenv("OLLAMA_MODELS", str(home / ".ollama/models"))
    return home
