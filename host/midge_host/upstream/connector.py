"""Keeps one upstream broker connected, for as long as the bridge runs."""

import asyncio
import logging
from pathlib import Path

from midge.broker import Broker
from midge_host.settings.upstreams import Address, Upstream
from midge_host.upstream.client import tls_context
from midge_host.upstream.presence import Presence
from midge_host.upstream.session import Session
from midge_host.upstream.spools import Spool
from midge_host.upstream.state import UpstreamState

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0  # while nothing answers, which costs the broker nothing
_REFUSED_PAUSE_SECONDS = 30.0  # for a broker that turns us away, or keeps hanging up
_STEADY_SECONDS = 1.0
_IDLE_MS = 60_000
_UNSUPPORTED_VERSION = 0x84
_UNSUPPORTED_WILL = (0x9A, 0x9B)  # retained, or at QoS 1

log = logging.getLogger("midge")


class Connector(UpstreamState):
    """`address` is the one in use or tried last. `problem` says why it is not connected."""

    def __init__(
        self, broker: Broker, settings: Upstream, spool: Spool, presence: Presence, folder: Path
    ) -> None:
        self._tls = tls_context(settings)
        super().__init__(broker, settings, spool, presence, folder)
        self.address = settings.url
        self.problem: str | None = None
        self._session: Session | None = None
        self._takes_full_will = True
        self._have_accepted: set[Address] = set()  # the protocol that is tried first
        self._reported: dict[Address, str] = {}
        broker.node.hooks.services.append(self)
        presence.on_change.append(self._announce)

    @property
    def connected(self) -> bool:
        return bool(self._session and self._session.is_open)

    def tick(self, now: int) -> int:
        return self._session.tick(now) if self._session and self._session.is_open else _IDLE_MS

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        pause = _FIRST_PAUSE_SECONDS
        while True:
            longest = _LONGEST_PAUSE_SECONDS
            for address in self.settings.addresses:
                self.address, started = address, loop.time()
                session = await self._negotiate()
                if session.was_accepted and loop.time() - started >= _STEADY_SECONDS:
                    pause = _FIRST_PAUSE_SECONDS
                    break  # The first address gets the first try again.
                if session.was_accepted or session.client.reason is not None:
                    longest = _REFUSED_PAUSE_SECONDS
            await asyncio.sleep(min(pause, longest))
            pause = min(2 * pause, longest)

    async def _negotiate(self) -> Session:
        """Serve a connection to its end, in MQTT 5 unless the broker cannot speak it."""
        session = await self._serve(self.settings.protocol != "3.1.1")
        client = session.client
        if session.was_accepted:
            self._have_accepted.add(self.address)
        elif client.reached:
            code = None if client.reason is None else client.reason.value
            # An older broker says so, or just hangs up, as any may while it restarts.
            is_older = code is None and self.address not in self._have_accepted
            if code in _UNSUPPORTED_WILL:
                self._takes_full_will = False
            elif self.settings.protocol is None and (is_older or code == _UNSUPPORTED_VERSION):
                session = await self._serve(False)
        self._report(session)
        return session

    async def _serve(self, mqtt5: bool) -> Session:
        self._session = session = Session(self, mqtt5)
        client, node = session.client, self.broker.node
        status = self.status(node.name, False)
        full = self._takes_full_will
        will = (status.topic, status.payload, int(full), full) if self.settings.presence else None
        try:
            await client.connect(self.address, self._tls, will)
            self.problem = None
            self._reported.clear()
            text = f"{self.name}: connected to {self.address} (MQTT {'5' if mqtt5 else '3.1.1'})"
            node.monitor.event("upstream/up", text, True)
            if not client.allowance.qos:
                log.warning("%s: it acknowledges nothing, so a break can lose messages", self.name)
            await asyncio.shield(client.closed)
        except ConnectionError as error:
            client.abort(str(error))
        finally:
            session.close()
        return session

    def _report(self, session: Session) -> None:
        self.problem = problem = session.client.closed.result()
        if self._reported.get(self.address) != problem:
            self._reported[self.address] = problem
            text = f"{self.name}: waiting for {self.address}: {problem}"
            self.broker.node.monitor.event("upstream/down", text, True)
            self.broker.wake()

    def _announce(self) -> None:
        if self._session and self._session.is_open:
            self._session.announce()
