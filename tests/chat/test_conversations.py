import asyncio

import pytest

from halfbyte.modules.chat import history, replies
from halfbyte.modules.chat.chat_files import read_chat, to_json
from halfbyte.modules.chat.tree import Attachment, Node
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.library.cards import Character, character_from
from halfbyte.modules.library.errors import ActionError, NotFound
from tests.chat.conftest import until
from tests.library.samples import FULL_CARD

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

    async def start(self, text, files=()):
        self.id = await self.conversations.send(self.account, self.id, text, files)

    async def settle(self):
        if reply := await self.reply():
            await reply.saving

    async def reply(self):
        return (await self.conversations.read(self.account, self.id))[1]

    async def send(self, *texts):
        for text in texts:
            await self.start(text)
            await self.settle()

    async def do(self, action, index, *values, **options):
        message = self.tree.path()[index].id
        result = await getattr(self.conversations, action)(self.account, self.id, message, *values, **options)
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
    await tab.start("one")
    assert engine.requests == []
    assert [node.content for node in on_disk()] == ["one", ""]
    await until(lambda: on_disk()[-1].content == "reply 1")
    assert "ending" not in on_disk()[-1].details

    with pytest.raises(ActionError, match="still being written"):
        await tab.start("from another tab")
    await tab.conversations.stop(tab.account, tab.id)
    await tab.settle()
    assert tab.texts == ["one", "reply 1"]
    assert on_disk()[-1].details["ending"] == "cancelled"
    assert tab.account.history.prompt(tab.id, tab.tree.path()[-1].id) == "one"


async def test_a_reply_stops_once_no_page_watches_it(tab, engine, monkeypatch):
    monkeypatch.setattr(replies, "SAVE_SECONDS", 0.01)
    monkeypatch.setattr(replies, "UNWATCHED_SECONDS", 0.02)
    engine.hold = True
    await tab.start("one")
    reply = await tab.reply()
    with reply.watched():
        assert not await reply.generation.wait(0.2)
    await tab.settle()
    assert tab.texts == ["one", "reply 1"]


async def test_each_version_keeps_the_turns_that_followed_it(tab, engine):
    await tab.send("one", "two")
    first = tab.tree.path()[1].id
    await tab.do("regenerate", 1)
    assert (tab.texts, engine.asked) == (["one", "reply 3"], [("user", "one")])
    await tab.conversations.choose(tab.account, tab.id, first)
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
    await tab.conversations.choose(tab.account, tab.id, removed.id)
    assert tab.texts == ["one", "reply 1", "two", "reply 2"]

    await tab.do("regenerate", 1)
    removed = await tab.do("remove_last_turn", -1)
    assert (removed.content, tab.texts) == ("reply 3", ["one", "reply 1", "two", "reply 2"])
    await tab.conversations.choose(tab.account, tab.id, removed.id)
    assert tab.texts == ["one", "reply 3"]


async def test_removing_a_resent_turn_brings_back_the_version_before_it(tab):
    await tab.send("one", "two", "three")
    whole = tab.texts
    await tab.do("edit", 2, "other", resend=True)
    removed = await tab.do("remove_last_turn", -1)
    assert (removed.content, tab.texts) == ("other", whole)
    await tab.conversations.choose(tab.account, tab.id, removed.id)
    assert tab.texts == ["one", "reply 1", "other", "reply 4"]


async def test_stepping_between_versions_leaves_a_removed_turn_removed(tab):
    await tab.send("one", "regretted")
    await tab.do("remove_last_turn", -1)
    first = tab.tree.path()[1].id
    await tab.do("regenerate", 1)
    await tab.conversations.choose(tab.account, tab.id, first)
    assert tab.texts == ["one", "reply 1"]
    assert tab.account.history.summaries("regretted") == []


async def test_undoing_a_removal_brings_back_the_turns_that_lead_to_it(tab):
    await tab.send("one", "two")
    removed = await tab.do("remove_last_turn", -1)
    await tab.do("remove_last_turn", -1)  # in another tab
    await tab.conversations.choose(tab.account, tab.id, removed.id)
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
    await getattr(tab.conversations, action)(tab.account, tab.id, message, *values, **options)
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
    await tab.start("Sum up", [Attachment("a.txt", "words")])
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
    assert other.history.prompt(tab.id, tab.tree.path()[-1].id) is None
    for attempt in (
        lambda: asyncio.to_thread(other.history.rename, tab.id, "mine"),
        lambda: asyncio.to_thread(other.history.set_deleted, tab.id, True),
        lambda: tab.conversations.send(other, tab.id, "hello"),
        lambda: tab.conversations.branch(other, tab.id, message),
        lambda: tab.conversations.stop(other, tab.id),
    ):
        with pytest.raises(NotFound):
            await attempt()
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


async def test_of_two_sends_at_once_one_is_refused(tab, engine):
    await tab.send("one")
    engine.hold = True
    outcomes = await asyncio.gather(tab.start("two"), tab.start("three"), return_exceptions=True)
    assert outcomes[0] is None and "still being written" in str(outcomes[1])
    await tab.conversations.close()
    assert tab.texts == ["one", "reply 1", "two", "reply 2"]


async def test_a_message_that_was_too_long_counts_again_once_it_is_shortened(tab, engine):
    engine.error = EngineUnavailable("Too long")
    await tab.send("huge")
    engine.error = None
    await tab.do("edit", 0, "small", resend=False)
    assert "error" not in tab.tree.path()[1].details
    await tab.send("next")
    assert engine.asked == [("user", "small\n\nnext")]


async def test_each_of_the_newest_replies_keeps_its_own_prompt(tab, monkeypatch):
    monkeypatch.setattr(history, "KEPT_PROMPTS", 2)
    await tab.send("one", "two")
    await tab.do("edit", 2, "other", resend=True)
    prompts = [
        tab.account.history.prompt(tab.id, id) for id, node in tab.tree.nodes.items() if node.role != "user"
    ]
    assert prompts == [None, "one|reply 1|two", "one|reply 1|other"]


async def test_the_figures_of_a_continued_reply_are_those_of_all_of_it(tab, engine):
    def figures():
        details = tab.tree.path()[-1].details
        return [
            details.get(key) for key in ("tokens", "tokens_per_second", "first_token_ms", "continued_from")
        ]

    await tab.send("one")
    reply = tab.tree.path()[-1]
    slow = {"tokens": 15, "tokens_per_second": 1000, "first_token_ms": 9, "ending": "length"}
    tab.account.history.rewrite(tab.id, reply.id, reply.content, slow)
    await tab.do("continue_reply", -1)
    assert figures() == [20, pytest.approx(1000), 9, None]
    await tab.do("continue_reply", -1)  # the end-of-text token is replaced
    assert figures() == [24, pytest.approx(24 / 0.025), 9, None]

    await tab.do("edit", -1, "mine", resend=False)
    await tab.do("continue_reply", -1)
    assert figures() == [5, 1000, 5, 4]
    engine.error = EngineUnavailable("No model")
    await tab.do("continue_reply", -1)
    assert figures() == [5, 1000, 5, 4]


async def test_chats_and_settings_follow_a_character_through_any_number_of_names(tab, engine, workspace):
    workspace.save_character(Character("Ada", "first"))
    tab.account.change({"character": "Ada"})
    await tab.send("one")
    workspace.save_character(Character("Bea", "second"), replacing="Ada")
    workspace.save_character(Character("Zoë", "third"), replacing="Bea")
    workspace.save_character(Character("Ada", "a stranger"))
    await tab.send("two")
    assert (engine.asked[0], engine.requests[-1].prompt.assistant_name) == (("system", "third"), "Zoë")
    assert tab.account.preferences.character == "Zoë"


async def test_a_cards_greetings_are_versions_and_its_lore_comes_when_it_is_mentioned(tab, engine, workspace):
    workspace.characters.save(character_from(FULL_CARD))
    tab.id = tab.conversations.draft(tab.account, "Zoë", greeting=2)
    await tab.send("A LAMP!")
    assert tab.texts[0] == "Go away, User."
    assert [node.content for node in tab.tree.children[0]] == [
        "Come in, User.",
        "Go away, User.",
        "Who is it?",
    ]
    assert engine.asked[0][1].endswith("Zoë lit the lamp.")

    workspace.characters.delete("Zoë")  # the chat has its own copy, and so has an export
    await tab.send("Goodbye")
    assert engine.asked[0][1].startswith("It is 1890.") and "lamp" not in engine.asked[0][1]
    assert read_chat("x.json", to_json(tab.tree), "Ann").character == character_from(FULL_CARD)
