"""The routes. A body is parsed (`protocol`), checked and tokenized (`orders`), queued (`exchange`),
decoded on the engine's thread (`worker`), and written back (`replies`).
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette import exceptions
from starlette.requests import ClientDisconnect

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.server.exchange import Exchange, Queue, error_response
from mtf_model.server.metrics import Counting, Metrics
from mtf_model.server.options import ServerOptions
from mtf_model.server.orders import Order, OrderTaker
from mtf_model.server.protocol import ChatBody, CompletionBody, ScoreBody
from mtf_model.server.replies import ChatReply, Json, Reply, ScoreReply
from mtf_model.server.worker import Worker


def create_app(taker: OrderTaker, worker: Worker, name: str, options: ServerOptions) -> FastAPI:
    metrics = Metrics(worker.engine)
    queue = Queue(worker, metrics, options.max_queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mtf_model"}
    card["max_model_len"] = taker.max_model_len

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if options.api_key and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(key, options.api_key.encode())
        ):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def check_name(asked: str | None) -> None:
        if options.served_model_name and asked not in (None, name):
            raise HTTPException(404, f"model={quoted(asked)} is not served here. Use {name!r}.")

    async def answer(
        request: Request, kind: Any, take: Callable[[Any], Order], reply: type[Reply]
    ) -> Response:
        start = time.perf_counter()
        body = kind.parse(await _body_of(request, options.max_request_bytes))
        check_name(body.model)
        queue.check_room(1)
        # Tokenizing a long text or compiling a grammar must not hold up the other streams.
        order = await asyncio.to_thread(take, body)
        reports_usage_last = order.recipe.streams and body.reports_usage_last
        return Exchange(queue, reply(order, name), reports_usage_last, start)

    api = APIRouter(dependencies=[Depends(check_key)])

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, taker.completion, Reply)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, taker.chat, ChatReply)

    @api.post("/v1/score")
    async def score(request: Request) -> Response:
        return await answer(request, ScoreBody, taker.score, ScoreReply)

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        check_name(asked)
        return card

    app = FastAPI(openapi_url=None)
    app.include_router(api)

    @app.get("/health")
    async def health() -> Json:
        if worker.failure:
            raise HTTPException(503, "The engine has failed, and the server is stopping.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        text, media_type = metrics.page()
        return Response(text, media_type=media_type)

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    for error in (UsageError, ClientDisconnect, exceptions.HTTPException, Exception):
        app.add_exception_handler(error, on_error)
    paths = {getattr(route, "path", "") for route in api.routes} | {"/health", "/metrics"}
    app.add_middleware(Counting, metrics, paths)
    return app


async def _body_of(request: Request, most: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise HTTPException(
                413, f"The request is larger than max_request_bytes={most}. Send less at a time."
            )
    return bytes(body)
