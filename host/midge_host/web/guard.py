"""Keeps out other people, and the other pages in the owner's browser."""

import asyncio
import hmac
import secrets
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
_PAUSE_SECONDS = 1  # After a wrong password, the next from that address waits this long.
_PATIENCE_SECONDS = 2  # A request that would wait longer is refused.


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class _Password:
    """Checks at most one wrong password a second for each address.

    A right password must wait too, or the answer would tell a guesser at once. So a browser that
    has logged in gets a cookie, and with it a pause of its own, which others at its address cannot
    prolong. The cookie is no login, because browsers send it to every port of this computer.
    """

    def __init__(self, password: str, port: int, on_wrong: Callable[[str], object]) -> None:
        self._password, self._on_wrong = password.encode(), on_wrong
        self._key = secrets.token_bytes()
        self._cookie_name = f"midge-{port}"
        self._paused_until: dict[str, float] = {}  # The keys are addresses and cookies.

    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        name, address = self._cookie_name, request.remote or ""
        cookie = request.cookies.get(name, "")
        is_known = hmac.compare_digest(cookie.encode(errors="replace"), self._sign(cookie).encode())
        header = request.headers.get("Authorization")
        if not (header and await self._is_right(header, cookie if is_known else address, address)):
            challenge = {"WWW-Authenticate": 'Basic realm="Midge", charset="UTF-8"'}
            raise web.HTTPUnauthorized(headers=challenge, text="Give any name, and web.password.\n")
        response = await handler(request)
        if not (is_known or response.prepared):
            cookie = self._sign(secrets.token_hex())
            response.set_cookie(name, cookie, httponly=True, samesite="Strict")
        return response

    def _sign(self, cookie: str) -> str:
        nonce = cookie.partition(".")[0]
        return f"{nonce}.{hmac.digest(self._key, nonce.encode(errors='replace'), 'sha256').hex()}"

    async def _is_right(self, header: str, asker: str, address: str) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (until := self._paused_until.get(asker, 0)) > (now := time.monotonic()):
            if until > deadline:
                text = "Too many wrong passwords are coming from this address.\n"
                raise web.HTTPTooManyRequests(text=text, headers={"Retry-After": "1"})
            await asyncio.sleep(until - now)
        if hmac.compare_digest(_password_in(header), self._password):
            return True
        self._paused_until = {other: end for other, end in self._paused_until.items() if end > now}
        self._paused_until[asker] = now + _PAUSE_SECONDS
        self._on_wrong(address)
        return False


def guard(
    password: str | None, port: int, on_wrong_password: Callable[[str], object]
) -> Middleware:
    login = _Password(password, port, on_wrong_password) if password else None

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_from_another_page(request):
            raise web.HTTPForbidden(text="Other web pages may not use this one.\n")
        if login:
            return await login.admit(request, handler)
        if not _names_loopback(request):  # A site could point its own name at 127.0.0.1.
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
