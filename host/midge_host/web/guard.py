"""Keeps out other people, and the other pages in the owner's browser."""

import hmac
import time
from collections.abc import Callable

from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler, Middleware

from midge_host.settings.health import is_loopback

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_PAUSE_SECONDS = 1  # An address is refused for this long after a wrong password.


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def guard(password: str | None, on_wrong_password: Callable[[str], object]) -> Middleware:
    paused_until: dict[str, float] = {}

    def check_password(request: web.Request, password: str) -> None:
        address, now = request.remote or "", time.monotonic()
        if paused_until.get(address, 0) > now:
            raise web.HTTPTooManyRequests(text="Wait a second after a wrong password.\n")
        if header := request.headers.get("Authorization"):
            if hmac.compare_digest(_password_in(header), password.encode()):
                return
            for other in [other for other, until in paused_until.items() if until <= now]:
                del paused_until[other]
            paused_until[address] = now + _PAUSE_SECONDS
            on_wrong_password(address)
        challenge = {"WWW-Authenticate": 'Basic realm="Midge", charset="UTF-8"'}
        raise web.HTTPUnauthorized(headers=challenge, text="Give any name, and web.password.\n")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_from_another_page(request):
            raise web.HTTPForbidden(text="Other web pages may not use this one.\n")
        if password:
            check_password(request, password)
        elif not _names_loopback(request):  # A site could point its own name at 127.0.0.1.
            raise web.HTTPForbidden(text="Without web.password, use localhost or 127.0.0.1.\n")
        return await handler(request)

    return check


def _password_in(header: str) -> bytes:
    try:
        return bytes(BasicAuth.decode(header, "utf-8").password, "utf-8")
    except ValueError:
        return b""


def _names_loopback(request: web.Request) -> bool:
    try:
        return is_loopback(request.url.host or "")
    except ValueError:
        return False


def _is_from_another_page(request: web.Request) -> bool:
    headers = request.headers
    if request.path == "/" and headers.get("Sec-Fetch-Dest") == "document":
        return False  # The reader followed a link.
    origin = headers.get("Origin", f"//{request.host}").partition("//")[2]
    site = headers.get("Sec-Fetch-Site", "none")
    return origin != request.host or site not in ("same-origin", "none")
