"""Keeps one upstream broker connected, for as long as the node runs.

A transport sets `dial`, and answers each call of it with on_connected() or on_failed().
"""

from midge.compat import TYPE_CHECKING, Any, Callable, const, ticks_diff
from midge.core.node import Node
from midge.message import Message
from midge.settings import Address
from midge.upstream.client import Client
from midge.upstream.presence import status_topic
from midge.upstream.spool import Spool

if TYPE_CHECKING:
    from midge.mqtt.outbox import Stream

_FIRST_PAUSE_MS = const(100)
_REFUSED_PAUSE_MS = const(30_000)  # for a broker that turns us away, or keeps hanging up
_SPACING_MS = const(1100)  # A cloud service, which always has TLS, may allow one CONNECT a second.
_STEADY_SECONDS = const(2)
_IDLE_MS = const(1000)
_UNSUPPORTED_VERSION = const(0x84)
_UNSUPPORTED_WILL = const(b"\x9a\x9b")  # retained, or at QoS 1
_FORBIDDEN_WILL = const(b"\x83\x87\x90\x9a\x9b")  # These may have other causes.


class Upstream:
    """`address` is the one in use or tried last. `problem` says why it is not connected."""

    spool_class = Spool
    longest_pause_ms = 2000  # while nothing answers, which costs the broker nothing
    dial: Callable[[Address], object] | None = None
    problem: str | None = None
    client: Client | None = None
    _is_dialling = _was_refused = False
    _has_full_will = True
    _place = _wait_ms = _waits_since = _accepted_at = _spacing_ms = _greeted_at = 0
    _pause_ms = _FIRST_PAUSE_MS

    def __init__(self, node: Node, settings: dict[str, Any]) -> None:
        self.node, self.settings, self.name = node, settings, settings["name"]
        self._addresses = [Address(url) for url in [settings["url"]] + settings["fallbacks"]]
        self.address = self._addresses[0]
        self.forwarder = spool = self.spool_class(node, settings)
        self.client_id = settings.get("client_id", "").encode() or spool.facts.get("client id")
        self._takes_all: dict[Address, None] = {}  # These have accepted the first way of asking.
        self._reported: dict[Address, str] = {}
        self._ask_in_full()
        node.hooks.services.append(self)
        node.hooks.on_close.append(self.leave)

    @property
    def connected(self) -> bool:
        return self.forwarder.online

    def tick(self, now: int) -> int:
        if self.client:
            return self.client.tick(now)
        if self._is_dialling or not self.dial:
            return _IDLE_MS
        wait_ms = self._wait_ms - abs(ticks_diff(now, self._waits_since))
        wait_ms = max(wait_ms, self._spacing_ms - abs(ticks_diff(now, self._greeted_at)))
        if wait_ms <= 0:
            self.address, self._is_dialling = self._addresses[self._place], True
            try:
                self.dial(self.address)
            except MemoryError:
                self._is_dialling = False
                raise
        return max(0, wait_ms)

    def on_connected(self, stream: "Stream") -> Client:
        """Return the connection, which is to be fed what the stream receives."""
        settings, address, spool, will = self.settings, self.address, self.forwarder, None
        client = Client(spool, stream, self._version)
        client.on_accepted, client.on_closed = self.on_accepted, self._on_closed
        if self._has_will:
            topic = spool.translator.remote_topic(status_topic(self.node.name.encode()))
            will = Message(topic, b"offline", int(self._has_full_will), self._has_full_will)
        username = address.username or settings.get("username")
        login = [username, address.password or settings.get("password")] if username else []
        window = min(settings["window"], self.node.store.window)
        client.greet(self.client_id, [part for part in login if part], will, window)
        self._spacing_ms, self._greeted_at = _SPACING_MS * address.uses_tls, self.node.clock.ticks()
        self.client, self._is_dialling = client, False
        return client

    def on_failed(self, problem: str) -> None:
        """Try the next address, or pause after the last."""
        self._is_dialling, self.problem, self._wait_ms = False, problem, 0
        self._place = (self._place + 1) % len(self._addresses)
        self._ask_in_full()
        if not self._place:
            longest = max(self.longest_pause_ms, _REFUSED_PAUSE_MS * self._was_refused)
            self._wait_ms, self._waits_since = min(self._pause_ms, longest), self.node.clock.now
            self._pause_ms, self._was_refused = 2 * self._wait_ms, False
        if self._reported.get(self.address) != problem:
            self._reported[self.address] = problem
            self.forwarder.report("down", "waiting for %s: %s" % (self.address, problem))
        self.node.agenda.request_turn()

    def on_accepted(self) -> None:
        client = self.client
        assert client
        client.start()
        self.problem, self._accepted_at = None, self.node.clock.uptime
        self._reported.clear()
        text = "connected to %s (MQTT %s)" % (self.address, "5" if client.version == 5 else "3.1.1")
        if self._has_will != self.settings["presence"]:
            text += "; it takes no will, so it cannot show that this node has died"
        elif client.version == 5 or self.settings.get("protocol"):
            self._takes_all[self.address] = None
        if not client.qos_max:
            text += "; it acknowledges nothing, so a message counts once it has been read"
        self.forwarder.report("up", text)

    def leave(self) -> None:
        """Say goodbye, and dial no more."""
        client, self.dial = self.client, None
        if client:
            self.client = None
            if self.node.application.is_open or not self.node.store.needs_commit():
                client.leave()
            else:  # A turn was cut short, so nothing may be committed or vouched for.
                client.outbox.broken = True
            client.outbox.close()

    def _ask_in_full(self) -> None:
        self._version = 4 if self.settings.get("protocol") == "3.1.1" else 5
        self._has_will = self.settings["presence"]

    def _on_closed(self) -> None:
        client = self.client
        if client and (client.is_accepted or not self._ask_for_less(client)):
            is_steady = self.node.clock.uptime - self._accepted_at >= _STEADY_SECONDS
            if client.is_accepted and (client.has_progressed or is_steady):
                # The first address gets the first try again.
                self._pause_ms, self._place = _FIRST_PAUSE_MS, -1
            self._was_refused |= client.is_accepted or client.reason > 0
            self.on_failed(client.problem)
        self.client = None

    def _ask_for_less(self, client: Client) -> bool:
        """Prepare to try the same address at once in another way, if there is one."""
        reason, may_fall_back, self._wait_ms = client.reason, not self.settings.get("protocol"), 0
        # A broker may just hang up on what it does not take, as any may while it restarts.
        is_unexplained = not (reason or client.is_blameless or self.address in self._takes_all)
        if reason in _UNSUPPORTED_WILL and self._has_will and self._has_full_will:
            self._has_full_will = False
        elif (
            client.version == 5
            and may_fall_back
            and (is_unexplained or reason == _UNSUPPORTED_VERSION)
        ):
            self._version = 4
        elif self._has_will and (reason in _FORBIDDEN_WILL or (is_unexplained and self._reported)):
            if is_unexplained:
                self._ask_in_full()
            self._has_will = False
        else:
            return False
        return True
