"""Which adapter a request's `model` means, and which model it runs on."""

import asyncio

from halfbyte.loaders.sources.local.adapters import LocalAdapter, is_copy_of
from halfbyte.modules.serving.models import LATEST, ModelManager


async def adapter_named(models: ModelManager, name: str | None) -> LocalAdapter | None:
    """The name is only compared with the listed ones, and never taken for a path."""
    if not name or models.engine.serves(name):
        return None
    adapters = await asyncio.to_thread(models.adapters, recent=True)
    folded = {name.casefold(), name.casefold().removesuffix(LATEST)}
    return adapters.get(name) or next(
        (one for one in adapters.values() if one.name.casefold() in folded), None
    )


async def base_of(models: ModelManager, adapter: LocalAdapter, may_load: bool) -> str | None:
    """The model that --lora gave it to; or a loaded copy of its stated base, a local one, or the default."""
    if given := models.given_base(adapter):
        return given
    stated = await asyncio.to_thread(adapter.stated_base)
    loaded = [model.name for model in models.pooled() if model.needs.task == "generate"]
    local = await asyncio.to_thread(models.names, recent=True) if may_load else []
    copies = (name for name in (*loaded, *sorted(local, key=len)) if is_copy_of(name, stated))
    default = models.engine.pool.residency.default
    return next(copies, default.name if default else None)
