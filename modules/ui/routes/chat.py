"""The Chat tab's routes. They bypass Gradio's queue, which polls, and costs the kernels too much.

FastAPI runs a route that is not `async` in a thread, which is where the database is used.
"""

import asyncio
import dataclasses
import sqlite3
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, WebSocket
from pydantic import BaseModel
from starlette.responses import Response

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.chat.chat_files import to_json, to_markdown
from halfbyte.modules.chat.tree import Attachment, Tree
from halfbyte.modules.ui.routes.chat_view import ChatView, Json
from halfbyte.modules.ui.routes.http_types import Count, CurrentVisitor, JsonLines, Text, download, send_each
from halfbyte.modules.ui.visitor import Site


class File(BaseModel):
    name: Text
    text: Text
    picture: Text = ""


class NewChat(BaseModel):
    character: Text | None = None  # None is the one in the settings
    greeting: Count = 1


class Sending(NewChat):
    chat: Text | None = None
    text: Text
    files: list[File] = []


class Action(BaseModel):
    action: Literal["regenerate", "continue", "save", "resend", "choose", "branch", "remove"]
    message: Count
    text: Text = ""


def chat_routes(site: Site) -> APIRouter:
    router, view, conversations = APIRouter(), ChatView(site), site.workspace.conversations

    @router.get("/chats")
    def chats(
        visitor: CurrentVisitor,
        search: str = "",
        limit: Annotated[Count, Query()] = 100,
        deleted: bool = False,
    ) -> list[Json]:
        return list(
            map(dataclasses.asdict, visitor.account.history.summaries(search, limit, deleted=deleted))
        )

    @router.post("/draft")
    def draft(visitor: CurrentVisitor, body: NewChat) -> Json:
        if body.character is not None:
            visitor.account.change({"character": body.character})
        tree = conversations.draft(visitor.account, greeting=body.greeting)
        return view.render(visitor.account, tree) | {"characters": site.workspace.characters.names()}

    @router.post("/send")
    async def send(visitor: CurrentVisitor, body: Sending) -> Json:
        account, files = visitor.account, [Attachment(**file.model_dump()) for file in body.files]
        chat: str | Tree | None = body.chat
        if not chat:
            chat = await asyncio.to_thread(conversations.draft, account, body.character, body.greeting)
        return await view.chat(account, await conversations.send(account, chat, body.text, files))

    @router.get("/chats/{chat}")
    async def messages(visitor: CurrentVisitor, chat: str, before: int | None = None) -> Json:
        return await view.chat(visitor.account, chat, before)

    @router.post("/chats/{chat}")
    async def act(visitor: CurrentVisitor, chat: str, body: Action) -> Json:
        target = visitor.account, chat, body.message
        match body.action:
            case "regenerate":
                await conversations.regenerate(*target)
            case "continue":
                await conversations.continue_reply(*target)
            case "save" | "resend":
                await conversations.edit(*target, body.text, resend=body.action == "resend")
            case "choose":
                await conversations.choose(*target)
            case "branch":
                chat = await conversations.branch(*target)
            case "remove":
                removed = await conversations.remove_last_turn(*target)
                return await view.chat(visitor.account, chat) | {"removed": dataclasses.asdict(removed)}
        return await view.chat(visitor.account, chat)

    @router.get("/chats/{chat}/reply")
    async def follow(visitor: CurrentVisitor, chat: str) -> JsonLines:
        _, reply = await conversations.read(visitor.account, chat)
        return JsonLines(view.follow(visitor.account, chat, reply))

    @router.websocket("/chats/{chat}/reply")
    async def follow_by_socket(socket: WebSocket, chat: str) -> None:
        """The same. A browser allows a host six connections among all its tabs, but sockets do not count."""
        try:
            account = site.visitor(socket).account
            _, reply = await conversations.read(account, chat)
        except (HalfbyteError, sqlite3.Error):
            return await socket.close()  # the page then asks the route above, which says why
        await send_each(socket, view.follow(account, chat, reply))

    @router.post("/chats/{chat}/stop")
    async def stop(visitor: CurrentVisitor, chat: str) -> None:
        await conversations.stop(visitor.account, chat)

    @router.post("/chats/{chat}/title")
    def rename(visitor: CurrentVisitor, chat: str, title: Annotated[Text, Body(embed=True)]) -> None:
        visitor.account.history.rename(chat, title)

    @router.post("/chats/{chat}/deleted")
    async def delete(visitor: CurrentVisitor, chat: str, deleted: Annotated[bool, Body(embed=True)]) -> None:
        await conversations.stop(visitor.account, chat)
        await asyncio.to_thread(visitor.account.history.set_deleted, chat, deleted)

    @router.get("/chats/{chat}/context")
    async def context(visitor: CurrentVisitor, chat: str) -> int | None:
        return await conversations.context_tokens(visitor.account, chat)

    @router.get("/chats/{chat}/prompt")
    def prompt(
        visitor: CurrentVisitor, chat: str, message: Annotated[Count | None, Query()] = None
    ) -> str | None:
        """Of a reply, which is the last one shown unless it is named."""
        history = visitor.account.history
        if message is None:
            message = next(
                (node.id for node in history.get(chat).path()[::-1] if node.role == "assistant"), 0
            )
        return history.prompt(chat, message)

    @router.get("/chats/{chat}/export.{format}")
    def export(visitor: CurrentVisitor, chat: str, format: Literal["json", "md"]) -> Response:
        tree = visitor.account.history.get(chat)
        speaker = conversations.speakers(visitor.account, tree)
        if format == "json":
            return download(tree.title, ".json", to_json(tree, visitor.account.history.pictures))
        return download(tree.title, ".md", to_markdown(tree, speaker.user_name, speaker.name))

    return router
