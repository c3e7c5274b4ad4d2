import asyncio
from types import SimpleNamespace

import pytest

from halfbyte.modules.chat.workspace import Workspace
from halfbyte.modules.engine.events import Delta, Finished, Started, Timings
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager


class NumberingEngine:
    """Answers "reply N" to the Nth request. With `hold` it then waits to be stopped."""

    def __init__(self):
        self.info = SimpleNamespace(name="fake", precision="4-bit", context_size=100, sampling_defaults={})
        self.state, self.options = "ready", None
        self.requests, self.hold, self.error = [], False, None

    async def generate(self, request, stop):
        self.requests.append(request)
        if self.error:
            raise self.error
        yield Started("fake", prompt_tokens=10, seed=1)
        yield Delta(f"reply {len(self.requests)}")
        if self.hold:
            await stop.wait()
        timings = dict.fromkeys(Timings.__dataclass_fields__, 5)
        yield Finished("cancelled" if stop.is_set() else "stop", Timings(**timings))

    async def render(self, request):
        text = "|".join(each.content for each in request.prompt.messages)
        return SimpleNamespace(text=text, tokens=text.encode())

    @property
    def asked(self):
        return [(each.role, each.content) for each in self.requests[-1].prompt.messages]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def engine():
    return NumberingEngine()


@pytest.fixture
def open_workspace(engine, tmp_path):
    startup = LoadOptions(model="", model_dir=tmp_path / "models")
    return lambda **options: Workspace(ModelManager(engine, startup, tmp_path), tmp_path, **options)


@pytest.fixture
def workspace(open_workspace):
    return open_workspace()


@pytest.fixture
def account(workspace):
    return workspace.account("ann")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
