"""The routes, and the way of a request.

Its body is parsed (`protocol`), checked and tokenized (`input_processor`), queued (`handler`),
decoded on the engine's thread (`async_engine`), and written back (`responses`).
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette import exceptions
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.server import options as server_options
from mtf_model.server.async_engine import AsyncEngine
from mtf_model.server.errors import FieldError, error_response
from mtf_model.server.handler import RequestHandler, RequestQueue
from mtf_model.server.input_processor import InputProcessor, ProcessedRequest
from mtf_model.server.metrics import Counting, Metrics
from mtf_model.server.options import ServerOptions
from mtf_model.server.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    RerankBody,
    ScoreBody,
)
from mtf_model.server.responses import (
    ChatResponse,
    CompletionResponse,
    EmbeddingResponse,
    Json,
    RerankResponse,
    ResponseBuilder,
    ScoreResponse,
)


def create_app(
    inputs: InputProcessor, engine: AsyncEngine, name: str, options: ServerOptions
) -> ASGIApp:
    metrics = Metrics(engine.engine)
    queue = RequestQueue(engine, metrics, options.max_queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mtf_model"}
    card["max_model_len"] = inputs.max_model_len

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if options.api_key and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(key, options.api_key.encode())
        ):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def check_name(asked: str | None) -> None:
        if options.served_model_name and asked not in (None, name):
            message = f"model={quoted(asked)} is not served here. Use {name!r}."
            raise FieldError("model", message, "model_not_found", 404)

    async def answer(
        request: Request,
        kind: type[Body],
        process: Callable[[Any], ProcessedRequest],
        response: type[ResponseBuilder],
    ) -> Response:
        start = time.perf_counter()
        body = kind.parse(await _body_of(request, options.max_request_bytes))
        check_name(body.model)
        queue.check_capacity(1)
        try:
            # Tokenizing a long text or compiling a grammar must not hold up the other streams.
            processed = await asyncio.to_thread(process, body)
        except UsageError as error:
            raise body.in_its_terms(error) from None
        return RequestHandler(queue, body, response(body, processed, name), start)

    api = APIRouter(dependencies=[Depends(check_key)])

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, inputs.completion, CompletionResponse)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, inputs.chat, ChatResponse)

    @api.post("/v1/score")
    async def score(request: Request) -> Response:
        return await answer(request, ScoreBody, inputs.score, ScoreResponse)

    @api.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return await answer(request, EmbeddingBody, inputs.embedding, EmbeddingResponse)

    @api.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        return await answer(request, RerankBody, inputs.rerank, RerankResponse)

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
        if engine.failure:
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
    if not options.allowed_origins:
        return app
    # Outside the app, this adds its headers to a 500 too.
    return CORSMiddleware(
        app, options.allowed_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"]
    )


async def _body_of(request: Request, max_bytes: int) -> bytes:
    body, chunks, seconds = bytearray(), request.stream(), server_options.STALL_SECONDS
    while True:
        try:
            async with asyncio.timeout(seconds):
                body += await anext(chunks)
        except StopAsyncIteration:
            return bytes(body)
        except TimeoutError:
            message = f"No more of the request's body came for {seconds:g} seconds. Send it again."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        if len(body) > max_bytes:
            raise HTTPException(
                413,
                f"The request is larger than max_request_bytes={max_bytes}. Send less at a time.",
            )
