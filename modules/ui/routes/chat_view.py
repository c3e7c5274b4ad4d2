"""A chat as the page shows it, and the changes to a reply that is being written."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

from starlette.concurrency import run_in_threadpool

from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.replies import Reply
from halfbyte.modules.chat.tree import Node, Tree
from halfbyte.modules.serving.reasoning import split_reasoning
from halfbyte.modules.ui.routes.markdown import GrowingMarkdown, Markdown
from halfbyte.modules.ui.visitor import Site

WINDOW = 40  # messages at a time; the page asks for earlier ones

Json = dict[str, Any]


class ChatView:
    """Renders chats as JSON for the page. Only `html` and `blocks` are markup; all else shows as text."""

    def __init__(self, site: Site) -> None:
        self._workspace = site.workspace
        self._stream = site.settings.stream
        self._markdown = Markdown()

    async def chat(self, account: Account, chat: str, before: int | None = None) -> Json:
        """The last messages, or those before one."""
        tree, reply = await self._workspace.conversations.read(account, chat)
        return await run_in_threadpool(self.render, account, tree, reply.message if reply else None, before)

    def render(
        self, account: Account, tree: Tree, writing: int | None = None, before: int | None = None
    ) -> Json:
        """Call it in a thread. `writing` is the message that the model is at."""
        path = tree.path() if before is None else tree.up_to(before)[:-1]
        character = tree.character and self._workspace.conversations.speakers(account, tree).name
        return {
            "id": tree.id or None,
            "title": tree.title,
            "character": character,
            "picture": bool(character and self._workspace.characters.picture(character)),
            "writing": writing,
            "earlier": max(0, len(path) - WINDOW),
            "messages": [self._message(tree, node, node.id == writing) for node in path[-WINDOW:]],
        }

    async def follow(self, account: Account, chat: str, reply: Reply | None) -> AsyncGenerator[Json, None]:
        """The prompt's progress, changes to the reply, and then the whole chat."""
        if reply is not None:
            with reply.watched():
                async with contextlib.aclosing(reply.generation.reading()) as reading:
                    async for progress in reading:
                        yield {"progress": progress and asdict(progress)}
                if self._stream:
                    async with contextlib.aclosing(self._changes(reply)) as changes:
                        async for change in changes:
                            yield change
                await asyncio.shield(reply.saving)
            if reply.failure:
                yield {"unsaved": reply.failure}
                return
        yield {"chat": await self.chat(account, chat)}

    async def _changes(self, reply: Reply) -> AsyncGenerator[Json, None]:
        growing, shown, reasoning = GrowingMarkdown(self._markdown), "", ""
        async with contextlib.aclosing(reply.generation.updates()) as updates:
            async for _ in updates:
                if reply.text != shown:
                    parts = split_reasoning(shown := reply.text)
                    keep, blocks = await run_in_threadpool(growing.update, parts.answer)
                    change = {"keep": keep, "blocks": blocks, "thinking": parts.thinking}
                    yield change if parts.reasoning == reasoning else change | {"reasoning": parts.reasoning}
                    reasoning = parts.reasoning

    def _message(self, tree: Tree, node: Node, writing: bool) -> Json:
        message = {
            "id": node.id,
            "role": node.role,
            "text": node.content,
            "attachments": [each.name for each in node.attachments if not each.picture],
            "pictures": [each.document() for each in node.attachments if each.picture],
            "versions": [version.id for version in tree.children[node.parent]],
            "details": node.details,
            "greeting": node.role == "assistant" and not node.parent,
            "writing": writing,
        }
        if node.role == "assistant":
            parts = split_reasoning("" if writing and not self._stream else node.content)
            message |= {"reasoning": parts.reasoning, "html": self._markdown.render(parts.answer)}
        return message
