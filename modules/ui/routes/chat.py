"""The Chat tab's routes. They bypass Gradio's queue, which polls, and costs the kernels too much."""

import dataclasses
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel
from starlette.responses import Response

from halfbyte.modules.chat.chat_files import to_json, to_markdown
from halfbyte.modules.chat.tree import Attachment
from halfbyte.modules.ui.routes.chat_view import ChatView, Json
from halfbyte.modules.ui.routes.http_types import Count, CurrentVisitor, JsonLines, Text, download
from halfbyte.modules.ui.visitor import Site


class File(BaseModel):
    name: Text
    text: Text


class Sending(BaseModel):
    chat: Text | None = None
    text: Text
    files: list[File] = []


class Action(BaseModel):
    action: Literal["regenerate", "continue", "save", "resend", "choose", "branch", "remove"]
    message: Count
    text: Text = ""


def chat_routes(site: Site) -> APIRouter:
    router, view, conversations = APIRouter(), ChatView(site), site.workspace.conversations

    def shown(visitor: CurrentVisitor, chat: str) -> Json:
        return view.chat(visitor.account, visitor.account.history.get(chat))

    @router.get("/chats")
    async def chats(
        visitor: CurrentVisitor, search: str = "", limit: Annotated[Count, Query()] = 100
    ) -> list[Json]:
        return [dataclasses.asdict(summary) for summary in visitor.account.history.summaries(search, limit)]

    @router.post("/draft")
    async def draft(
        visitor: CurrentVisitor, character: Annotated[Text | None, Body(embed=True)] = None
    ) -> Json:
        if character is not None:
            visitor.account.change({"character": character})
        names = site.workspace.characters.names()
        return view.chat(visitor.account, conversations.draft(visitor.account)) | {"characters": names}

    @router.post("/send")
    async def send(visitor: CurrentVisitor, body: Sending) -> Json:
        files = [Attachment(file.name, file.text) for file in body.files]
        return shown(visitor, conversations.send(visitor.account, body.chat, body.text, files))

    @router.get("/chats/{chat}")
    async def messages(visitor: CurrentVisitor, chat: str, before: int | None = None) -> Json:
        return view.chat(visitor.account, visitor.account.history.get(chat), before)

    @router.post("/chats/{chat}")
    async def act(visitor: CurrentVisitor, chat: str, body: Action) -> Json:
        target = visitor.account, chat, body.message
        match body.action:
            case "regenerate":
                conversations.regenerate(*target)
            case "continue":
                conversations.continue_reply(*target)
            case "save" | "resend":
                conversations.edit(*target, body.text, resend=body.action == "resend")
            case "choose":
                conversations.choose(*target)
            case "branch":
                chat = conversations.branch(*target)
            case "remove":
                removed = conversations.remove_last_turn(*target)
                return shown(visitor, chat) | {"removed": dataclasses.asdict(removed)}
        return shown(visitor, chat)

    @router.get("/chats/{chat}/reply")
    async def follow(visitor: CurrentVisitor, chat: str) -> JsonLines:
        return JsonLines(
            view.follow(visitor.account, chat, conversations.reply(visitor.account.history.get(chat)))
        )

    @router.post("/chats/{chat}/stop")
    async def stop(visitor: CurrentVisitor, chat: str) -> None:
        conversations.stop(visitor.account, chat)

    @router.post("/chats/{chat}/title")
    async def rename(visitor: CurrentVisitor, chat: str, title: Annotated[Text, Body(embed=True)]) -> None:
        visitor.account.history.rename(chat, title)

    @router.post("/chats/{chat}/deleted")
    async def delete(visitor: CurrentVisitor, chat: str, deleted: Annotated[bool, Body(embed=True)]) -> None:
        conversations.stop(visitor.account, chat)
        visitor.account.history.set_deleted(chat, deleted)

    @router.get("/chats/{chat}/context")
    async def context(visitor: CurrentVisitor, chat: str) -> int | None:
        return await conversations.context_tokens(visitor.account, visitor.account.history.get(chat))

    @router.get("/chats/{chat}/prompt")
    async def prompt(visitor: CurrentVisitor, chat: str) -> str | None:
        return visitor.account.history.last_prompt(chat)

    @router.get("/chats/{chat}/export.{format}")
    async def export(visitor: CurrentVisitor, chat: str, format: Literal["json", "md"]) -> Response:
        tree = visitor.account.history.get(chat)
        speaker = conversations.speakers(visitor.account, tree)
        data = to_json(tree) if format == "json" else to_markdown(tree, speaker.user_name, speaker.name)
        return download(tree.title, f".{format}", data)

    return router
