"""The HTTP side of a server: its routes, their statuses, and the reading of bodies."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fhejax.errors import Error, FormatError
from fhejax.serving import protocol
from fhejax.serving.admission import Admission
from fhejax.serving.keys import KeySet
from fhejax.serving.limits import Refusal
from fhejax.serving.metrics import Metrics
from fhejax.serving.service import Service
from fhejax.serving.states import States

T = TypeVar("T")

_SLOWEST = 64 << 10  # bytes a second at which a body may arrive
_BYTES: dict[str, Any] = {
    "content": {protocol.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
}
_TAKES: dict[str, Any] = {"openapi_extra": {"requestBody": _BYTES | {"required": True}}}
_GIVES: dict[str, Any] = {"response_class": Response, "responses": {200: _BYTES}}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

_log = logging.getLogger("fhejax.serving")


def build_app(service: Service, admission: Admission) -> FastAPI:
    """The ASGI application of a service."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.stop)

    # The pages for browsers would load scripts from other hosts.
    app = FastAPI(
        title="fhejax",
        version="1",
        description=protocol.__doc__ or "",
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.state.service, app.state.admission = service, admission
    app.state.threads = concurrent.futures.ThreadPoolExecutor(service.limits.queue + 4, "fhejax-request")
    service.metrics.queue.set_function(lambda: admission.requests)
    app.add_middleware(_Outcomes, metrics=service.metrics)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.include_router(_router)
    return app


class _Identify(HTTPBearer):
    """A request's owner. It is one dependency, since FastAPI takes a third of a millisecond for each."""

    async def __call__(self, request: Request) -> str:  # type: ignore[override]
        bearer = await super().__call__(request)
        token, peer = bearer and bearer.credentials, request.client and request.client.host
        return request.app.state.admission.identify(token, peer, request.url.hostname)


Owner = Annotated[str, Depends(_Identify(scheme_name="HTTPBearer", auto_error=False))]
KeyId = Annotated[str, Path(max_length=64, description="The client's `key_id`.")]
_router = APIRouter()
_CLIENT = "/v1/programs/{program}/clients/{key_id}"


@_router.get("/health")
async def health() -> dict[str, str]:
    """A server answers only once its programs are warm. This needs no token."""
    return {"status": "ready"}


@_router.get("/metrics", response_class=Response)
async def metrics(request: Request, owner: Owner) -> Response:
    """Figures in the text format of Prometheus."""
    text = prometheus_client.generate_latest(_service(request).metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@_router.get("/v1/catalog")
async def catalog(request: Request, owner: Owner) -> dict[str, list[str]]:
    """The names of the programs and of the public files."""
    offered = _service(request).catalog
    return {"programs": list(offered.models), "files": list(offered.files)}


@_router.get("/v1/files/{name}", **_GIVES)
async def public_file(request: Request, owner: Owner, name: str) -> Response:
    """A public file, such as a tokenizer."""
    if (path := _service(request).catalog.files.get(name)) is None or not path.is_file():
        raise Refusal(404, "there is no public file of this name. See /v1/catalog.")
    return FileResponse(path, media_type=protocol.MEDIA_TYPE)


@_router.get("/v1/programs/{program}/interface", **_GIVES)
async def interface(request: Request, owner: Owner, program: str) -> Response:
    """The `Interface`. Calls repeat the header `Fhejax-Fingerprint`, and hold up to `Fhejax-Items` items.

    If the program keeps a state, `Fhejax-State-Argument` is that argument's position.
    """
    model = _service(request).catalog.model(program)
    headers = {protocol.FINGERPRINT: model.terms.fingerprint, protocol.ITEMS: str(model.calls.items)}
    if model.terms.state is not None:
        headers[protocol.STATE_ARGUMENT] = str(model.terms.state)
    return Response(model.interface_file, headers=headers, media_type=protocol.MEDIA_TYPE)


@_router.get(_CLIENT + "/keys")
async def missing_keys(
    request: Request, owner: Owner, program: str, key_id: KeyId
) -> dict[str, list[tuple[str, int]]]:
    """The kind and the step of each key that the program needs, and that has not arrived."""
    return {"missing": await _blocking(request, _keys(request, owner, program, key_id).missing)}


@_router.put(_CLIENT + "/keys/{kind}/{step}", status_code=204, **_TAKES)
async def put_key(request: Request, owner: Owner, program: str, key_id: KeyId, kind: str, step: int) -> None:
    """Store one `SwitchingKey`. It is on the disk when this answers."""
    service, keys = _service(request), _keys(request, owner, program, key_id)
    if (awaited := service.catalog.model(program).keys.awaited.get((kind, step))) is None:
        raise Refusal(404, "this program needs no such key. See its interface.")
    with request.app.state.admission.queued(size := _length(request, awaited.size)):
        await _blocking(request, service.storage.require_room, keys.folder, size)
        await _blocking(request, service.put_key, keys, (kind, step), await _body(request, size))


@_router.delete(_CLIENT + "/keys", status_code=204)
async def delete_keys(request: Request, owner: Owner, program: str, key_id: KeyId) -> None:
    """Forget this client's keys."""
    await _blocking(request, _service(request).delete_keys, _keys(request, owner, program, key_id))


@_router.post(_CLIENT + "/calls", **_TAKES, **_GIVES)
async def call(
    request: Request,
    owner: Owner,
    program: str,
    key_id: KeyId,
    fingerprint: Annotated[str, Query(description="The header that came with the interface.")],
    session: Annotated[str | None, Query(max_length=64, description="A name of the client's choice.")] = None,
    state: Annotated[str | None, Query(description="The header `Fhejax-State` of the last answer.")] = None,
) -> Response:
    """Run the program. Repeating a call is safe. 409 asks for keys, and 410 says that a session's state is gone."""
    service = _service(request)
    model = service.catalog.model(program)
    if fingerprint != model.terms.fingerprint:
        raise Refusal(
            412, "the program's interface is no longer the one that this client has. Connect again."
        )
    if (session is None) != (model.terms.state is None) or (session is None and state is not None):
        raise Refusal(400, "a call has a session if, and only if, its program keeps a state.")
    keys = KeySet(service.storage, model, owner, key_id)
    states = None if session is None else States(service.storage, owner, key_id, session)
    awaited = model.calls.whole if state is None else model.calls.continued
    with request.app.state.admission.queued(size := _length(request, awaited.size)):
        if states is not None:
            await _blocking(request, service.storage.require_room, states.folder, model.terms.state_bytes)
        body = await _body(request, size)
        answer, handle = await _blocking(request, service.call, model, keys, body, states, state)
    return Response(
        answer, headers={protocol.STATE: handle} if handle else None, media_type=protocol.MEDIA_TYPE
    )


@_router.delete("/v1/clients/{key_id}/sessions/{session}", status_code=204)
async def delete_session(request: Request, owner: Owner, key_id: KeyId, session: str) -> None:
    """Forget a session's state."""
    storage = _service(request).storage
    await _blocking(request, storage.remove, States(storage, owner, key_id, session).folder)


def _service(request: Request) -> Service:
    return request.app.state.service


def _keys(request: Request, owner: str, program: str, key_id: str) -> KeySet:
    service = _service(request)
    return KeySet(service.storage, service.catalog.model(program), owner, key_id)


async def _blocking(request: Request, function: Callable[..., T], *arguments: Any) -> T:
    """In a thread, so that bodies keep moving meanwhile."""
    work = functools.partial(function, *arguments)
    return await asyncio.get_running_loop().run_in_executor(request.app.state.threads, work)


def _length(request: Request, limit: int) -> int:
    """The size of a body that may be read."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != protocol.MEDIA_TYPE:
        raise Refusal(415, f"a body is the bytes of fhe.dumps, with Content-Type: {protocol.MEDIA_TYPE}.")
    if not (length := request.headers.get("content-length", "")).isdecimal():
        raise Refusal(411, "a body needs a Content-Length.")
    if len(length) > 20 or int(length) > limit:
        raise Refusal(
            413, f"this body is too large: by the program's interface, it takes up to {limit} bytes."
        )
    return int(length)


async def _body(request: Request, size: int) -> bytes:
    chunks, left = [], size
    try:
        async with asyncio.timeout(_service(request).limits.body_timeout + size / _SLOWEST):
            async for chunk in request.stream():
                chunks.append(chunk)
                if (left := left - len(chunk)) < 0:
                    raise Refusal(413, "this body is longer than its Content-Length.")
    except TimeoutError:
        raise Refusal(408, "this body took too long to arrive. Send it again.") from None
    except ClientDisconnect:
        raise Refusal(400, "this body was cut off.") from None
    return b"".join(chunks)


async def _malformed(request: Request, error: Any) -> Response:
    faults = (f"`{fault['loc'][-1]}`: {fault['msg']}" for fault in error.errors())
    return _refusal(422, f"this address is malformed. {'. '.join(faults)}.")


def _refusal(status: int, message: str) -> Response:
    return Response(json.dumps({"detail": message}), status, _HEADERS.get(status), "application/json")


def _answer_to(error: Exception) -> Response:
    if isinstance(error, Refusal):
        return _refusal(error.status, str(error))
    if isinstance(error, Error) and not isinstance(error, OSError):
        return _refusal(400 if isinstance(error, FormatError) else 422, str(error))
    # Its message may quote a request, so only its class and its place are logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s:\n%s", type(error).__name__, place)
    return _refusal(500, f"the server failed with {type(error).__name__}. Its log says where.")


class _Outcomes:
    """Turns errors into answers, and counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, answered = time.perf_counter(), False

        async def counting(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered, operation = True, getattr(scope.get("endpoint"), "__name__", "other")
                self._metrics.requests.labels(operation, message["status"]).inc()
                self._metrics.seconds.labels(operation).observe(time.perf_counter() - started)
            await send(message)

        try:
            await self._app(scope, receive, counting)
        except Exception as error:
            if answered:
                raise
            await _answer_to(error)(scope, receive, counting)
