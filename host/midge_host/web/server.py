"""The routes. All are GETs, and none changes anything."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from midge.broker import Broker
from midge.errors import MidgeError
from midge.topics.filters import EITHER, compile_filter
from midge_host.common.errors import CommandError, printable
from midge_host.health.collector import Collector
from midge_host.health.findings import examine, is_well
from midge_host.health.report import LINK_KINDS, backlog_kinds, is_silent
from midge_host.settings.health import Web
from midge_host.web import metrics, retained
from midge_host.web.guard import add_headers, guard
from midge_host.web.tail import Tail

_STATIC = Path(__file__).with_name("static")
# Given here, as the system's own table is wrong about .js on some Windows machines.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_TAILS_MAX = 16
_BATCH_SECONDS = 0.25


def _all_printable(value: Any) -> Any:
    """Clients choose some of a report's text, which must not reorder or hide what is around it."""
    match value:
        case str():
            return printable(value)
        case dict():
            return {printable(key): _all_printable(item) for key, item in value.items()}
        case list() | tuple():
            return [_all_printable(item) for item in value]
    return value


class _Site:
    def __init__(self, broker: Broker, collector: Collector) -> None:
        self._broker = broker
        self._collector = collector
        self._files = {path.name: path for path in _STATIC.iterdir()}
        self._tails = 0

    async def file(self, request: web.Request) -> web.Response:
        path = self._files.get(request.match_info["name"] or "index.html")
        if not path:
            raise web.HTTPNotFound
        return web.Response(text=path.read_text("utf-8"), content_type=_TYPES[path.suffix])

    async def health(self, _: web.Request) -> web.Response:
        findings = examine(self._collector.reports())
        lines = [printable(f"{f.level}: {f.subject}: {f.text}") for f in findings]
        well = is_well(findings)
        text = "\n".join(["well" if well else "unwell", *lines, ""])
        return web.Response(text=text, status=200 if well else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        body = metrics.render(self._collector.reports())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def state(self, request: web.Request) -> web.Response:
        reports = self._collector.reports()
        heard = self._collector.nodes.get(request.query.get("node") or reports[0]["name"])
        state = {
            "nodes": [{**report, "silent": is_silent(report)} for report in reports],
            "findings": [asdict(finding) for finding in examine(reports)],
            "history": list(heard.history) if heard else [],
            "kinds": {"backlog": backlog_kinds(), "link": LINK_KINDS},
        }
        return web.json_response(_all_printable(state))

    async def retained(self, request: web.Request) -> web.Response:
        reports, search = self._collector.reports(), request.query.get("search", "")
        return web.json_response(await retained.listing(self._broker.node, reports, search))

    async def value(self, request: web.Request) -> web.Response:
        topic = request.query.get("topic", "").encode()
        return web.json_response(retained.whole_value(self._broker.node, topic))

    async def tail(self, request: web.Request) -> web.StreamResponse:
        """Send server-sent events, each a batch of messages."""
        if self._tails >= _TAILS_MAX:
            raise web.HTTPServiceUnavailable(text=f"{_TAILS_MAX} pages are open already.\n")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        tail = Tail(self._broker.node)
        self._tails += 1
        try:
            tail.subscribe(compile_filter(request.query.get("filter", "#").encode(), EITHER), 0)
            self._broker.wake()
            with suppress(ConnectionError):
                await response.prepare(request)
                while True:
                    await response.write(f"data: {json.dumps(tail.take())}\n\n".encode())
                    await asyncio.sleep(_BATCH_SECONDS)
        except ValueError as error:
            raise web.HTTPBadRequest(text=f"The filter is not valid: {error}.\n") from None
        except MidgeError as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None
        finally:
            self._tails -= 1
            tail.remove()
            self._broker.wake()
        return response


@asynccontextmanager
async def serving(settings: Web, broker: Broker, collector: Collector) -> AsyncIterator[None]:
    def on_wrong_password(address: str) -> None:
        broker.node.monitor.event("login/failed", f"wrong web.password from {address}")

    password = settings.password.get_secret_value() if settings.password else None
    site, app = _Site(broker, collector), web.Application()
    app.middlewares.append(guard(password, settings.port, on_wrong_password))
    app.on_response_prepare.append(add_headers)
    app.router.add_get("/healthz", site.health)
    app.router.add_get("/metrics", site.metrics)
    app.router.add_get("/api/state", site.state)
    app.router.add_get("/api/retained", site.retained)
    app.router.add_get("/api/value", site.value)
    app.router.add_get("/api/tail", site.tail, allow_head=False)
    app.router.add_get("/{name:[^/]*}", site.file)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            place = f"{settings.host}:{settings.port}"
            raise CommandError(f"cannot serve the status page on {place}: {cause}") from None
        yield
    finally:
        await runner.cleanup()
