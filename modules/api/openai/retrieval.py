"""The routes."""

from fastapi import APIRouter

from halfbyte.modules.api.off_loop import OffLoopRoute
from halfbyte.modules.api.service import Service


def retrieval_routes(service: Service) -> APIRouter:
    return APIRouter(route_class=OffLoopRoute)
