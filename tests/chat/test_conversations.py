import pytest

from halfbyte.modules.chat import replies
from halfbyte.modules.chat.chat_files import read_chat, to_json
from halfbyte.modules.chat.tree import Attachment, Node
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.errors import ActionError, NotFound
from tests.chat.conftest import until

pytestmark = pytest.mark.anyio


class Tab:
    """One chat, with each action waiting for its reply."""

    def __init__(self, workspace, account):
        self.conversations, self.account, self.id = workspace.conversations, account, None

    @property
    def tree(self):
        return self.account.history.get(self.id)

    @property
    def texts(self):
        return [node.content for node in self.tree.path()]

    def start(self, text, files=()):
        self.id = self.conversations.send(self.account, self.id, text, files)

    async def settle(self):
        await until(lambda: not self.conversations.reply(self.tree))

    async def send(self, *texts):
        for text in texts:
            self.start(text)
            await self.settle()

    async def do(self, action, index, *values, **options):
        message = self.tree.path()[index].id
        result = getattr(self.conversations, action)(self.account, self.id, message, *values, **options)
        await self.settle()
        return result


@pytest.fixture
def tab(workspace, account):
    return Tab(workspace, account)


async def test_the_message_is_on_disk_before_the_engine_hears_of_it_and_the_reply_as_it_grows(
    tab, engine, open_workspace
):
    def on_disk():
        return open_workspace().account("ann").history.get(tab.id).path()

    engine.hold = True
    tab.start("one")
    assert engine.requests == []
    assert [node.content for node in on_disk()] == ["one", ""]
    await until(lambda: on_disk()[-1].content == "reply 1")
    assert "ending" not in on_disk()[-1].details

    with pytest.raises(ActionError, match="still being written"):
        tab.start("from another tab")
    tab.conversations.stop(tab.account, tab.id)
    await tab.settle()
    assert tab.texts == ["one", "reply 1"]
    assert on_disk()[-1].details["ending"] == "cancelled"
    assert tab.account.history.last_prompt(tab.id) == "one"


async def test_a_reply_stops_once_no_page_watches_it(tab, engine, monkeypatch):
    monkeypatch.setattr(replies, "SAVE_SECONDS", 0.01)
    monkeypatch.setattr(replies, "UNWATCHED_SECONDS", 0.02)
    engine.hold = True
    tab.start("one")
    reply = tab.conversations.reply(tab.tree)
    with reply.watched():
        assert not await reply.generation.wait(0.2)
    await tab.settle()
    assert tab.texts == ["one", "reply 1"]


async def test_each_version_keeps_the_turns_that_followed_it(tab, engine):
    await tab.send("one", "two")
    first = tab.tree.path()[1].id
    await tab.do("regenerate", 1)
    assert (tab.texts, engine.asked) == (["one", "reply 3"], [("user", "one")])
    tab.conversations.choose(tab.account, tab.id, first)
    assert tab.texts == ["one", "reply 1", "two", "reply 2"]


async def test_editing_continuing_and_branching(tab, engine):
    await tab.send("one", "two")
    await tab.do("edit", 1, "mended", resend=False)
    await tab.do("edit", 2, "other", resend=True)
    assert engine.asked == [("user", "one"), ("assistant", "mended"), ("user", "other")]
    await tab.do("continue_reply", 3)
    assert engine.requests[-1].prompt.continue_last
    assert tab.texts == ["one", "mended", "other", "reply 3reply 4"]

    branch = await tab.do("branch", 1)
    assert [node.content for node in tab.account.history.get(branch).path()] == ["one", "mended"]
    assert len(tab.texts) == 4


async def test_removing_a_turn_can_be_undone_and_spares_other_versions(tab):
    await tab.send("one", "two")
    with pytest.raises(ActionError, match="another tab"):
        await tab.do("remove_last_turn", 1)
    removed = await tab.do("remove_last_turn", -1)
    assert (removed.content, len(tab.tree.nodes)) == ("two", 2)
    tab.conversations.choose(tab.account, tab.id, removed.id)
    assert tab.texts == ["one", "reply 1", "two", "reply 2"]

    await tab.do("regenerate", 1)
    await tab.do("remove_last_turn", -1)
    assert tab.texts == []
    assert "reply 2" in [node.content for node in tab.tree.nodes.values()]


async def test_stepping_between_versions_leaves_a_removed_turn_removed(tab):
    await tab.send("one", "regretted")
    await tab.do("remove_last_turn", -1)
    first = tab.tree.path()[1].id
    await tab.do("regenerate", 1)
    tab.conversations.choose(tab.account, tab.id, first)
    assert tab.texts == ["one", "reply 1"]
    assert tab.account.history.summaries("regretted") == []


async def test_undoing_a_removal_brings_back_the_turns_that_lead_to_it(tab):
    await tab.send("one", "two")
    removed = await tab.do("remove_last_turn", -1)
    await tab.do("remove_last_turn", -1)  # in another tab
    tab.conversations.choose(tab.account, tab.id, removed.id)
    assert len(read_chat("export.json", to_json(tab.tree), "Ann").nodes) == 4
    assert tab.texts == ["one", "reply 1", "two", "reply 2"]


@pytest.mark.parametrize(
    ("action", "index", "values", "options", "ending"),
    [
        ("regenerate", 3, [], {}, ["two", "reply 4"]),
        ("continue_reply", 3, [], {}, ["two", "reply 2reply 4"]),
        ("edit", 2, ["mine"], {"resend": True}, ["mine", "reply 4"]),
        ("edit", 2, ["mine"], {"resend": False}, ["mine", "reply 2"]),
    ],
)
async def test_work_on_a_version_that_another_tab_has_left_is_shown(
    tab, action, index, values, options, ending
):
    await tab.send("one", "two")
    message = tab.tree.path()[index].id
    await tab.do("regenerate", 1)  # in another tab
    getattr(tab.conversations, action)(tab.account, tab.id, message, *values, **options)
    await tab.settle()
    assert tab.texts == ["one", "reply 1", *ending]


async def test_a_failure_keeps_the_message_and_spoils_no_later_turn(tab, engine):
    engine.error = EngineUnavailable("No model")
    await tab.send("one")
    assert tab.tree.path()[-1].details["error"] == "No model"
    engine.error = None
    await tab.do("regenerate", -1)
    assert [node.content for node in tab.tree.nodes.values()] == ["one", "reply 2"]

    engine.error = EngineUnavailable("Too long")
    await tab.send("huge")
    engine.error = None
    await tab.send("short")
    assert engine.asked == [("user", "one"), ("assistant", "reply 2"), ("user", "short")]


async def test_the_prompt_has_the_settings_the_character_and_attachments(tab, engine, workspace):
    workspace.characters.save(Character("Zoë", "{{char}} knows <USER>.", "Hi, {{user}}."))
    tab.account.change(
        {"character": "Zoë", "name1": "Ann", "custom_system_message": "Be {{char}}.", "seed": 7}
    )
    tab.account.change({"preset": "Precise", "top_k": 3})
    tab.start("Sum up", [Attachment("a.txt", "words")])
    await tab.settle()
    assert engine.asked == [
        ("system", "Be Zoë.\n\nZoë knows Ann."),
        ("assistant", "Hi, Ann."),
        ("user", 'Attached file a.txt:\n"""\nwords\n"""\n\nSum up'),
    ]
    request = engine.requests[-1]
    assert (request.prompt.user_name, request.prompt.assistant_name) == ("Ann", "Zoë")
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.seed) == (0.2, 3, 7)

    workspace.characters.delete("Zoë")
    await tab.send("Still there?")
    assert "Zoë knows Ann." in engine.asked[0][1]


async def test_turns_that_cannot_fit_are_never_sent_and_are_counted(tab, engine):
    roles = ["user", "assistant"] * 500
    nodes = [Node(id=id, parent=id - 1, role=role, content="x" * 100) for id, role in enumerate(roles, 1)]
    tab.id = tab.account.history.create("long", None, nodes)
    tab.account.change({"custom_system_message": "Stay."})
    await tab.send("last")
    assert [engine.asked[0], engine.asked[1][0], engine.asked[-1]] == [
        ("system", "Stay."),
        "user",
        ("user", "last"),
    ]
    assert len(engine.asked) == 1 + 15
    assert tab.tree.path()[-1].details["dropped_messages"] == 1001 - 15


async def test_another_user_can_neither_see_nor_change_a_chat(tab, workspace):
    await tab.send("secret")
    other, message = workspace.account("bob"), tab.tree.path()[0].id
    assert other.history.summaries() == other.history.summaries("secret") == []
    assert other.history.last_prompt(tab.id) is None
    for attempt in (
        lambda: other.history.rename(tab.id, "mine"),
        lambda: other.history.set_deleted(tab.id, True),
        lambda: tab.conversations.send(other, tab.id, "hello"),
        lambda: tab.conversations.branch(other, tab.id, message),
        lambda: tab.conversations.stop(other, tab.id),
    ):
        with pytest.raises(NotFound):
            attempt()
    own = other.history.create("own", None)
    other.history.rewrite(own, message, "changed", {})
    other.history.remove_turn(own, message, delete=True)
    assert tab.texts == ["secret", "reply 1"]


async def test_writing_in_a_chat_that_another_tab_deleted_brings_it_back(tab):
    await tab.send("one")
    tab.account.history.set_deleted(tab.id, True)
    assert tab.account.history.summaries() == []
    await tab.send("two")
    assert [summary.title for summary in tab.account.history.summaries()] == ["one"]
