"""Identifies the sender of a request to the page, and their rights."""

import re
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.workspace import Workspace
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.ui.options import UiSettings

GUEST_COOKIE = "halfbyte_guest"  # tells browsers apart under --multi-user


class Forbidden(ActionError):
    """The visitor lacks the right."""


@dataclass(frozen=True, slots=True)
class Visitor:
    """The sender of a request to the page: their account and their rights."""

    account: Account
    user: str | None
    admin: bool
    signed_in: bool
    guest: bool

    def require_admin(self) -> None:
        if not self.admin:
            raise Forbidden("This needs the admin key; enter it in the Models tab")

    @property
    def may_delete_models(self) -> bool:
        """Under --multi-user with no admin key, every stranger is an admin."""
        return self.admin and not self.guest

    def require_may_delete_models(self) -> None:
        self.require_admin()
        if not self.may_delete_models:
            raise Forbidden("This server is open to guests, so its page cannot delete or replace a model")

    def require_editor(self) -> None:
        """Characters and presets are shared by everyone."""
        if self.guest:
            raise Forbidden("With --multi-user the shared characters and presets cannot be changed")
        self.require_admin()


@dataclass(frozen=True, slots=True)
class Site:
    """The workspace and the page's flags, which every route and callback works with."""

    workspace: Workspace
    settings: UiSettings

    def visitor(self, request: HTTPConnection) -> Visitor:
        """The server's guard has let the request in, and noted who sent it."""
        user = request.scope.get("halfbyte.user")
        owner = "" if user is None else f"user:{user}"
        if self.settings.multi_user and user is None:
            if not (guest := guest_id(request)):
                raise Forbidden("This server tells its visitors apart by a cookie; allow it, and reload")
            owner = f"guest:{guest}"
        return Visitor(
            self.workspace.account(owner),
            user,
            admin=request.scope.get("halfbyte.admin", False),
            signed_in=request.scope.get("halfbyte.signed_in", False),
            guest=self.settings.multi_user,
        )


def guest_id(request: HTTPConnection) -> str | None:
    value = request.cookies.get(GUEST_COOKIE, "")
    return value if re.fullmatch("[0-9a-f]{32}", value) else None
