"""The actions on a chat, such as send and edit. Each starts from what is stored, not from a tab."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.prompts import chat_prompt, failed_at_once, speakers
from halfbyte.modules.chat.replies import Reply
from halfbyte.modules.chat.tree import ROOT, Attachment, Node, Tree
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Request
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.errors import ActionError, NotFound

MOST_PICTURES = 32  # of a message
BLANK_REPLY = Node(role="assistant", content="", details={"model": ""})

Result = TypeVar("Result")


class Conversations:
    """The actions on chats, and the replies that are being written.

    An action does its reading and writing in a thread, and has the chat to itself meanwhile, so two tabs
    cannot interleave.
    """

    def __init__(self, engine: EngineClient, characters: Characters) -> None:
        self._engine = engine
        self._characters = characters
        self._replies: dict[str, Reply] = {}  # by chat
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def read(self, account: Account, chat: str) -> tuple[Tree, Reply | None]:
        """A chat, and the reply that is being written in it."""
        async with self._lock(chat):
            reply = self._writing(chat)  # first, since one that ends meanwhile may be read in part
            return await asyncio.to_thread(account.history.get, chat), reply

    def speakers(self, account: Account, tree: Tree) -> Character:
        """Call it in a thread."""
        return speakers(self._character(tree), account.preferences)

    def draft(self, account: Account, character: str | None = None, greeting: int = 1) -> Tree:
        """The chat that the first message would start, which is not stored. Call it in a thread.

        Without `character` it has the one in the settings. Its greetings are versions, numbered from 1.
        """
        preferences, card = account.preferences, None
        with contextlib.suppress(NotFound):
            if name := preferences.character if character is None else character:
                card = self._characters.get(name)
        texts = speakers(card, preferences).greetings
        chosen = greeting if 1 <= greeting <= len(texts) else 1
        nodes = (
            Node(id=id, role="assistant", content=text, chosen=id == chosen)
            for id, text in enumerate(texts, 1)
        )
        return Tree("", "", card, nodes)

    async def send(
        self, account: Account, chat: str | Tree | None, text: str, files: Sequence[Attachment] = ()
    ) -> str:
        """Returns the chat, which is a new one for a draft or None."""
        if not text.strip() and not files:
            raise ActionError("Type a message first")
        if len(pictures := [each.picture for each in files if each.picture]) > MOST_PICTURES:
            raise ActionError(f"A message takes up to {MOST_PICTURES} pictures; remove some")
        for picture in pictures:  # a draft may have outlived its database
            await asyncio.to_thread(account.history.pictures.get, picture, thumbnail=True)
        if not isinstance(chat, str):
            draft = chat or await asyncio.to_thread(self.draft, account)
            title = text.strip() or files[0].name
            chat = await asyncio.to_thread(
                account.history.create, title, draft.character, draft.nodes.values()
            )

        def add(tree: Tree) -> int:
            said, path = Node(role="user", content=text, attachments=tuple(files)), tree.path()
            return account.history.append(tree.id, path[-1].id if path else ROOT, said, BLANK_REPLY)

        await self._write(account, chat, add)
        return chat

    async def regenerate(self, account: Account, chat: str, message: int) -> None:
        """Another version of a reply, or a reply to a message of the user's."""

        def add(tree: Tree) -> int:
            node = tree.node(message)
            if node.role == "user":
                return account.history.append(chat, node.id, BLANK_REPLY)
            if node.parent == ROOT:
                raise ActionError("A greeting answers nothing, so it cannot be regenerated; edit it")
            return account.history.append(chat, node.parent, BLANK_REPLY) if node.content else node.id

        await self._write(account, chat, add)

    async def continue_reply(self, account: Account, chat: str, message: int) -> None:
        def find(tree: Tree) -> int:
            if tree.node(message).role != "assistant":
                raise ActionError("Only a reply can be continued")
            return message

        await self._write(account, chat, find)

    async def edit(self, account: Account, chat: str, message: int, text: str, *, resend: bool) -> None:
        """Edits a message in place, or with `resend` as a new version that gets its own reply."""

        def change(tree: Tree) -> int | None:
            node, history = tree.node(message), account.history
            if not text.strip() and not node.attachments:
                raise ActionError("A message cannot be empty")
            if resend and node.role == "user":
                version = dataclasses.replace(node, content=text, created=0)
                return history.append(chat, node.parent, version, BLANK_REPLY)
            if text != node.content:
                history.rewrite(chat, message, text, {"ending": "edited"})
                for reply in filter(failed_at_once, tree.children[message]):  # that was of the old text
                    history.rewrite(chat, reply.id, "", {})
                history.choose(chat, message)
                history.touch(chat)
            return None

        await self._write(account, chat, change)

    async def choose(self, account: Account, chat: str, message: int) -> None:
        """Steps to a version, or undoes the removal of a turn."""
        await self._write(account, chat, lambda tree: account.history.choose(chat, message))

    async def branch(self, account: Account, chat: str, message: int) -> str:
        """A new chat that ends with this message."""

        def copy() -> str:
            tree = account.history.get(chat)
            nodes = [dataclasses.replace(node, chosen=True) for node in tree.up_to(message)]
            branch = account.history.create(f"{tree.title[:100]} (branch)", tree.character, nodes)
            account.history.touch(branch)
            return branch

        return await asyncio.to_thread(copy)

    async def remove_last_turn(self, account: Account, chat: str, message: int) -> Node:
        """Removes the version of the last turn that is shown. Another version of it then shows.

        `message` is the last one that the tab shows. Returns the first message that went: the user's, or
        the reply if later turns follow another version of that.
        """

        def remove(tree: Tree) -> Node:
            path = tree.path()
            if not path or path[-1].id != message:
                raise ActionError("This chat has changed in another tab; look at it again first")
            said = next((node for node in path[:-3:-1] if node.role == "user"), None)
            if said is None:
                raise ActionError("There is no turn to remove")
            leading_on = [reply for reply in tree.children[said.id] if tree.children[reply.id]]
            if leading_on and path[-1] is not said and path[-1] not in leading_on:
                gone, others = path[-1], leading_on
            else:
                gone, others = said, [node for node in tree.children[said.parent] if node is not said]
            is_end = gone is not said or not leading_on  # or else later turns would go with it
            account.history.remove_turn(
                chat, gone.id, delete=is_end, instead=others[-1].id if others else None
            )
            return gone

        async with self._lock(chat):
            return await self._change(account, chat, remove)

    async def stop(self, account: Account, chat: str) -> None:
        if reply := (await self.read(account, chat))[1]:
            reply.generation.stop()

    async def context_tokens(self, account: Account, chat: str) -> int | None:
        """How much of the context the chat fills with today's settings, if a model is awake to say."""
        tree = await asyncio.to_thread(account.history.get, chat)
        if self._engine.state == "ready" and tree.nodes:
            with contextlib.suppress(HalfbyteError):
                request, _ = await asyncio.to_thread(lambda: self._request(account, tree, tree.path()))
                return len((await self._engine.render(request)).tokens)
        return None

    async def close(self) -> None:
        """Returns once every reply is saved."""
        for reply in self._replies.values():
            reply.generation.stop()
        await asyncio.gather(*(reply.saving for reply in self._replies.values()))

    def _lock(self, chat: str) -> asyncio.Lock:
        return self._locks.setdefault(chat, asyncio.Lock())

    def _writing(self, chat: str) -> Reply | None:
        reply = self._replies.get(chat)
        return None if reply is None or reply.saving.done() else reply

    async def _change(self, account: Account, chat: str, change: Callable[[Tree], Result]) -> Result:
        """Calls `change` in a thread, with the chat as it is stored. The caller holds the chat's lock."""
        is_writing = self._writing(chat) is not None
        tree = await asyncio.to_thread(account.history.get, chat)
        if is_writing:
            raise ActionError("A reply is still being written in this chat; wait for it, or stop it")
        return await asyncio.to_thread(change, tree)

    async def _write(self, account: Account, chat: str, change: Callable[[Tree], int | None]) -> None:
        """Makes a change, and has the model write in the message that it returns, if it returns one."""
        async with self._lock(chat):
            if (message := await self._change(account, chat, change)) is None:
                return
            earlier, request, dropped = await asyncio.to_thread(self._prepare, account, chat, message)
            reply = self._replies[chat] = Reply(
                self._engine, request, account, chat=chat, earlier=earlier, dropped=dropped
            )
            reply.saving.add_done_callback(lambda _: self._replies.pop(chat))

    def _prepare(self, account: Account, chat: str, message: int) -> tuple[Node, Request, int]:
        tree = account.history.get(chat)
        *before, last = tree.up_to(message)
        if last.content.strip():
            request, dropped = self._request(account, tree, [*before, last], continue_last=True)
        else:
            last = dataclasses.replace(last, content="")
            request, dropped = self._request(account, tree, before)
        account.history.choose(chat, message)  # another tab may have stepped to another version
        account.history.touch(chat)
        return last, request, dropped

    def _request(
        self, account: Account, tree: Tree, path: Sequence[Node], *, continue_last: bool = False
    ) -> tuple[Request, int]:
        context_size = info.context_size if (info := self._engine.info) else None
        prompt, dropped = chat_prompt(
            path,
            self._character(tree),
            account.preferences,
            context_size,
            continue_last=continue_last,
            pictures=account.history.pictures,
        )
        return account.request(prompt), dropped

    def _character(self, tree: Tree) -> Character | None:
        """Edits to a character reach its chats, and they outlive its deletion."""
        try:
            return tree.character and self._characters.get(tree.character.name)
        except NotFound:
            return tree.character
