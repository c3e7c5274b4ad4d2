"""Imports, exports and attachments. A file is a request's body and is never stored as it came."""

import asyncio
import io
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse, Response

from halfbyte.modules.chat.attachments import read_attachment, read_picture
from halfbyte.modules.chat.chat_files import read_chat
from halfbyte.modules.chat.pictures import is_picture, media_type
from halfbyte.modules.chat.tree import Attachment
from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.library.preferences import read_settings
from halfbyte.modules.ui.routes.chat_view import Json
from halfbyte.modules.ui.routes.http_types import CurrentVisitor, download
from halfbyte.modules.ui.visitor import Site, Visitor

FILES_AT_ONCE = 2  # parsing holds the GIL, and the event loop waits its turn behind each thread

Parsed = TypeVar("Parsed")


def file_routes(site: Site) -> APIRouter:
    router, characters, presets = APIRouter(), site.workspace.characters, site.workspace.presets
    parsing = asyncio.Semaphore(FILES_AT_ONCE)

    async def parse_body(request: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Not in asyncio's own threads, which are few, and which the API's requests need."""
        body = io.BytesIO()  # joining the pieces at once would hold up the event loop
        async for piece in request.stream():
            body.write(piece)
        async with parsing:
            return await run_in_threadpool(parse, body.getvalue())

    @router.post("/attach")
    async def attach(visitor: CurrentVisitor, name: str, request: Request) -> Json:
        def read(data: bytes) -> Attachment:
            if is_picture(name, data):
                return read_picture(name, data, visitor.account.history.pictures)
            return read_attachment(name, data)

        return (await parse_body(request, read)).document()

    @router.get("/pictures/{id}")
    def attached_picture(visitor: CurrentVisitor, id: str, thumbnail: bool = False) -> Response:
        data = visitor.account.history.pictures.get(id, thumbnail=thumbnail)
        headers = {"Cache-Control": "private, max-age=86400", "X-Content-Type-Options": "nosniff"}
        return Response(data, headers=headers, media_type=media_type(data))

    @router.post("/import/{kind}")
    async def import_file(
        visitor: CurrentVisitor,
        kind: Literal["chat", "character", "preset", "settings"],
        name: str,
        request: Request,
    ) -> Json:
        """`key` is what the thing is now known by, and `unused` the file's keys that mean nothing here."""
        return await parse_body(request, partial(store, visitor, kind, name))

    def store(visitor: Visitor, kind: str, name: str, data: bytes) -> Json:
        account = visitor.account
        if kind == "chat":
            tree = read_chat(name, data, account.preferences.name1, account.history.pictures)
            return {"key": account.history.create(tree.title, tree.character, tree.nodes.values())}
        if kind == "settings":
            changes, unused = read_settings(name, data)
            account.apply(changes)
            return {"key": name, "unused": unused + account.missing_choices(characters)}
        visitor.require_editor()
        if kind == "character":
            return {"key": characters.add_file(name, data)}
        key, unused = presets.add_file(name, data)
        return {"key": key, "unused": unused}

    @router.get("/export/{kind}")
    def export(
        visitor: CurrentVisitor, kind: Literal["character", "preset", "settings"], name: str = ""
    ) -> Response:
        if kind == "character":
            document = characters.get(name).document()
        elif kind == "preset":
            document = {"name": name, **visitor.account.sampler_values}
        else:
            name, document = "settings", visitor.account.preferences.document()
        return download(name, ".yaml", to_yaml(document))

    @router.get("/picture")
    def picture(name: str) -> FileResponse:
        if path := characters.picture(name):
            return FileResponse(path)
        raise NotFound(f"{name} has no picture")

    return router
