import json

import pytest

from halfbyte.modules.engine.sampling import grammar_trial


@pytest.fixture(autouse=True, scope="package")
def trials_in_this_process():
    """A process for each of some hundred small grammars would take a minute."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar_trial, "tried", lambda kind, text: json.loads(grammar_trial._try(kind, text)))
        yield
