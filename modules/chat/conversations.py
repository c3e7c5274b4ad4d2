"""The actions on a chat, such as send and edit. Each starts from what is stored, not from a tab."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.prompts import chat_prompt, speakers
from halfbyte.modules.chat.replies import Reply
from halfbyte.modules.chat.tree import ROOT, Attachment, Node, Tree
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Request
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.errors import ActionError, NotFound

BLANK_REPLY = Node(role="assistant", content="", details={"model": ""})


class Conversations:
    """The actions on chats, and the replies that are being written.

    No action awaits between reading a chat and writing it, so two tabs cannot interleave.
    """

    def __init__(self, engine: EngineClient, characters: Characters) -> None:
        self._engine = engine
        self._characters = characters
        self._replies: dict[str, Reply] = {}  # by chat

    def reply(self, tree: Tree) -> Reply | None:
        """The one that is being written."""
        return self._replies.get(tree.id)

    def speakers(self, account: Account, tree: Tree) -> Character:
        return speakers(self._character(tree), account.preferences)

    def draft(self, account: Account) -> Tree:
        """The chat that the first message would start. It is not stored."""
        preferences = account.preferences
        character = None
        with contextlib.suppress(NotFound):
            character = self._characters.get(preferences.character) if preferences.character else None
        greeting = speakers(character, preferences).greeting
        return Tree("", "", character, [Node(id=1, role="assistant", content=greeting)] if greeting else [])

    def send(self, account: Account, chat: str | None, text: str, files: Sequence[Attachment] = ()) -> str:
        """Returns the chat, which is a new one for None."""
        if not text.strip() and not files:
            raise ActionError("Type a message first")
        if chat is None:
            draft = self.draft(account)
            chat = account.history.create(text.strip() or files[0].name, draft.character, draft.path())
        path = self._require_idle(account, chat).path()
        said = Node(role="user", content=text, attachments=tuple(files))
        self._answer(account, chat, path[-1].id if path else ROOT, said)
        return chat

    def regenerate(self, account: Account, chat: str, message: int) -> None:
        """Another version of a reply, or a reply to a message of the user's."""
        node = self._require_idle(account, chat).node(message)
        if node.role == "user":
            self._answer(account, chat, node.id)
        elif node.parent == ROOT:
            raise ActionError("A greeting answers nothing, so it cannot be regenerated; edit it")
        elif node.content:
            self._answer(account, chat, node.parent)
        else:
            self._write(account, chat, node.id)

    def continue_reply(self, account: Account, chat: str, message: int) -> None:
        if self._require_idle(account, chat).node(message).role != "assistant":
            raise ActionError("Only a reply can be continued")
        self._write(account, chat, message)

    def edit(self, account: Account, chat: str, message: int, text: str, *, resend: bool) -> None:
        """Edits a message in place, or with `resend` as a new version that gets its own reply."""
        node = self._require_idle(account, chat).node(message)
        if not text.strip() and not node.attachments:
            raise ActionError("A message cannot be empty")
        if resend and node.role == "user":
            self._answer(account, chat, node.parent, dataclasses.replace(node, content=text, created=0))
        elif text != node.content:
            account.history.rewrite(chat, message, text, {"ending": "edited"})
            account.history.choose(chat, message)
            account.history.touch(chat)

    def choose(self, account: Account, chat: str, message: int) -> None:
        """Steps to a version, or undoes the removal of a turn."""
        self._require_idle(account, chat)
        account.history.choose(chat, message)

    def branch(self, account: Account, chat: str, message: int) -> str:
        """A new chat that ends with this message."""
        tree = account.history.get(chat)
        nodes = [dataclasses.replace(node, chosen=True) for node in tree.up_to(message)]
        branch = account.history.create(f"{tree.title[:100]} (branch)", tree.character, nodes)
        account.history.touch(branch)
        return branch

    def remove_last_turn(self, account: Account, chat: str, message: int) -> Node:
        """Removes a chat's last turn.

        `message` is the last one that the tab shows. Returns the user's message that went.
        """
        tree = self._require_idle(account, chat)
        path = tree.path()
        if not path or path[-1].id != message:
            raise ActionError("This chat has changed in another tab; look at it again first")
        said = next((node for node in path[:-3:-1] if node.role == "user"), None)
        if said is None:
            raise ActionError("There is no turn to remove")
        # Later turns under another version of its reply stay reachable, as a version of the next message.
        leads_on = any(tree.children[reply.id] for reply in tree.children[said.id])
        account.history.remove_turn(chat, said.id, delete=not leads_on)
        return said

    def stop(self, account: Account, chat: str) -> None:
        if reply := self.reply(account.history.get(chat)):
            reply.generation.stop()

    async def context_tokens(self, account: Account, tree: Tree) -> int | None:
        """How much of the context the chat fills, if a model can say."""
        path, info = tree.path(), self._engine.info
        if not path or info is None:
            return None
        if path[-1].details.get("model") == info.name and "context_tokens" in path[-1].details:
            return int(path[-1].details["context_tokens"])
        if self._engine.state == "ready":
            with contextlib.suppress(HalfbyteError):
                return len((await self._engine.render(self._request(account, tree, path)[0])).tokens)
        return None

    async def close(self) -> None:
        """Returns once every reply is saved."""
        for reply in self._replies.values():
            reply.generation.stop()
        await asyncio.gather(*(reply.saving for reply in self._replies.values()))

    def _require_idle(self, account: Account, chat: str) -> Tree:
        tree = account.history.get(chat)
        if self.reply(tree):
            raise ActionError("A reply is still being written in this chat; wait for it, or stop it")
        return tree

    def _answer(self, account: Account, chat: str, parent: int, *said: Node) -> None:
        self._write(account, chat, account.history.append(chat, parent, *said, BLANK_REPLY))

    def _write(self, account: Account, chat: str, message: int) -> None:
        tree = account.history.get(chat)
        path = tree.up_to(message)
        text = path[-1].content if path[-1].content.strip() else ""
        request, dropped = self._request(account, tree, path if text else path[:-1], continue_last=bool(text))
        account.history.choose(chat, message)  # another tab may have stepped to another version
        account.history.touch(chat)
        reply = self._replies[chat] = Reply(
            self._engine, request, account, chat=chat, message=message, earlier_text=text, dropped=dropped
        )
        reply.saving.add_done_callback(lambda _: self._replies.pop(chat))

    def _request(
        self, account: Account, tree: Tree, path: Sequence[Node], *, continue_last: bool = False
    ) -> tuple[Request, int]:
        context_size = self._engine.info.context_size if self._engine.info else None
        prompt, dropped = chat_prompt(
            path, self._character(tree), account.preferences, context_size, continue_last=continue_last
        )
        return account.request(prompt), dropped

    def _character(self, tree: Tree) -> Character | None:
        """Edits to a character reach its chats, and they outlive its deletion."""
        try:
            return tree.character and self._characters.get(tree.character.name)
        except NotFound:
            return tree.character
