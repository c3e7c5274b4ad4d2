"""Imports, exports and attachments. A file is a request's body and is never stored as it came."""

import asyncio
import dataclasses
from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import FileResponse, Response

from halfbyte.modules.chat.attachments import read_attachment
from halfbyte.modules.chat.chat_files import read_chat
from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.library.preferences import read_settings
from halfbyte.modules.ui.routes.chat_view import Json
from halfbyte.modules.ui.routes.http_types import CurrentVisitor, download
from halfbyte.modules.ui.visitor import Site


def file_routes(site: Site) -> APIRouter:
    router, characters, presets = APIRouter(), site.workspace.characters, site.workspace.presets

    @router.post("/attach")
    async def attach(name: str, request: Request) -> Json:
        return dataclasses.asdict(await asyncio.to_thread(read_attachment, name, await request.body()))

    @router.post("/import/{kind}")
    async def import_file(
        visitor: CurrentVisitor,
        kind: Literal["chat", "character", "preset", "settings"],
        name: str,
        request: Request,
    ) -> Json:
        """`key` is what the thing is now known by, and `unused` the file's keys that mean nothing here."""
        data, account = await request.body(), visitor.account
        if kind == "chat":
            tree = read_chat(name, data, account.preferences.name1)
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
    async def export(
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
    async def picture(name: str) -> FileResponse:
        if path := characters.picture(name):
            return FileResponse(path)
        raise NotFound(f"{name} has no picture")

    return router
