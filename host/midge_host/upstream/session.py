"""One connection to an upstream broker, as the NeighbourConnection that a Forwarder drives."""

from collections.abc import Iterator
from functools import partial

from paho.mqtt.client import MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from midge.core.agenda import Worker
from midge.core.destination import Destination
from midge.forward import stamp
from midge.message import Message
from midge.store.records import read_message
from midge_host.upstream.client import Client
from midge_host.upstream.inbound import Inbound
from midge_host.upstream.outbound import Outbound
from midge_host.upstream.own_retained import OwnRetained
from midge_host.upstream.spools import in_full
from midge_host.upstream.state import UpstreamState
from midge_host.upstream.subscriptions import Subscriptions
from midge_host.upstream.translation import Filters, Outgoing

_RESTORING = b"restoring"  # This fact says that the broker still lacks our retained messages.


class Session(Worker):
    is_open = was_accepted = False
    merges = True  # A broker may send a copy for each filter that matches.

    def __init__(self, upstream: UpstreamState, mqtt5: bool) -> None:
        self._upstream = upstream
        self._node = upstream.broker.node
        self._spool = upstream.forwarder
        self._translator = upstream.translator
        self._history = upstream.history
        self._pending = upstream.memory.pending
        self._announced: dict[str, bool] = {}
        self._announcements: dict[str, bool | None] = {}  # only the newest of each node
        self._restoring: Iterator[Message | None] | None = None
        self._is_behind = False  # something has to go up before the spool does
        self.client = Client(upstream.settings, upstream.client_id, mqtt5, self)

    # What the client hears

    def on_accepted(self) -> None:
        upstream, client, spool = self._upstream, self.client, self._spool
        settings, memory = upstream.settings, upstream.memory
        ourselves = upstream.broker.server.sessions.get(upstream.client_id.encode())
        if ourselves and ourselves.online:
            return client.abort("it is this bridge's own listener")
        self._node.clock.update()
        self._subscriptions = asked = Subscriptions(settings, client, memory.filters)
        self.wants, self.advertise, self.mark_pass = asked.wants, asked.advertise, asked.mark_pass
        self._own_retained = own_retained = OwnRetained(upstream, asked, client.allowance)
        self._inbound = Inbound(upstream, client, asked, own_retained)
        self._outbound = Outbound(upstream, client)
        self._outbound.on_sent = self._inbound.on_sent
        self._outbound.on_retained = self._inbound.on_retained_upstream
        if not client.allowance.session_present:
            memory.echoes.clear()
            memory.mirrored.clear()  # What a broker has forgotten, nobody has deleted.
            memory.facts.put(_RESTORING, 1)
        if memory.facts.get(_RESTORING) and client.allowance.retain:
            self._restoring = self._retained_to_restore()
        self.is_open = self.was_accepted = self._is_behind = True
        spool.connect(self)
        if self._history:
            self._history.start()
        self.announce()

    def on_message(self, message: MQTTMessage) -> None:
        if self.is_open:
            self._inbound.receive(message)
            self._upstream.broker.wake()

    def on_answer(self, packet_id: int, reason: ReasonCode) -> None:
        if not self._outbound.on_answer(packet_id, reason):
            was_refused = self._subscriptions.on_answer(packet_id, reason)
            if was_refused and self._spool.interest:
                self._spool.interest.changed(b"")  # for the narrower filters that it stood for
        self.wake()

    # The NeighbourConnection, with the three methods that on_accepted() adds

    def wake(self) -> None:
        self._node.agenda.wake(self)
        self._upstream.broker.wake()

    def has_room(self, qos: int) -> bool:
        return not self._is_behind and self._outbound.has_room(qos)

    def ask_again(self, asker: Destination, compiled: bytes) -> None:
        if self._node.store.retained.lacks_copies:
            self._subscriptions.ask_again(compiled)
            self.wake()

    def forward(self, message: Message, is_spooled: bool) -> None:
        if self._spool.interest and not is_spooled:
            self._spool.interest.hurry()  # A reply to this may depend on a new filter.
        message = in_full(self._node, message)
        self._spool.on_forwarded(message)
        if self._translator.has_been_up(message):
            return self._break_ring(message, is_spooled)
        is_history = self._history and self._history.takes(message)
        section = self._upstream.settings.history_prefix if is_history else ""
        self._outbound.send(
            self._translator.upward(message, section), message if is_spooled else None
        )
        if not is_spooled:
            self._pending.save()

    # The node's turn

    def work(self) -> bool:
        has_more = self.is_open and self._send_some()
        self._pending.save()  # before any answer can release what was sent
        return has_more

    def _send_some(self) -> bool:
        for _ in range(self._node.limits.turn_records):
            if self._history and self._history.look_ahead():
                return True
            if not self._outbound.has_room(1):
                break
            if not self._send_ahead():
                self._is_behind = False
                break
        else:
            return True
        has_more = self._spool.work()
        self._spool.catch_up()
        if self._spool.interest and self._spool.interest.is_idle():
            self._subscriptions.withdraw_unwanted()
        return has_more

    def tick(self, now: int) -> int:
        wait = min(self._inbound.tick(now), self._outbound.tick(now))
        is_pending = self._history and self._history.is_due()
        is_due = is_pending or self._outbound.due_retry() or self._own_retained.due_mark
        if is_due and self._outbound.has_room(1):
            self.wake()
        return wait

    def announce(self) -> None:
        """Have whatever changed in the nodes' presence published."""
        if self._upstream.settings.presence:
            nodes = self._upstream.presence.nodes()
            names = sorted(nodes.keys() | self._announced.keys())
            changed = [name for name in names if nodes.get(name) != self._announced.get(name)]
            self._announcements |= {name: nodes.get(name) for name in changed}
            self._announced = nodes
        self.wake()

    def close(self) -> None:
        """Forget the connection, first saying goodbye if it is the bridge that is leaving."""
        if self.is_open:
            self.is_open = False
            self._spool.disconnect()
            self._outbound.on_closed()
            if not self.client.closed.done():
                for name in self._announced:
                    farewell = self._upstream.status(name, False)
                    farewell.qos = 0  # There may be no room in the window.
                    self._outbound.send(farewell)
                self.client.leave()
        self.client.abort("the bridge stopped")

    def _break_ring(self, message: Message, is_spooled: bool) -> None:
        upstream, monitor = self._upstream, self._node.monitor
        monitor.count("dropped/upstream_ring")
        if is_spooled:
            self._spool.release(message.seq)
        if not upstream.is_in_ring:
            upstream.is_in_ring = True
            text = "what goes up is published back to this bridge; one link carries both ways"
            monitor.event("upstream/ring", f"{upstream.name}: {text}, so remove the other", True)

    def _send_ahead(self) -> bool:
        """Take one step with what is not in the spool. Return False if there is no such thing."""
        outgoing: Outgoing | None = None
        if retry := self._outbound.due_retry():
            outgoing = retry
        elif self._announcements:
            name = next(iter(self._announcements))
            outgoing = self._upstream.status(name, self._announcements.pop(name))
        elif self._own_retained.due_mark:
            outgoing, self._own_retained.due_mark = self._own_retained.due_mark, None
        elif self._history and self._history.is_due():
            newest = self._history.take_pending()
            outgoing = self._translator.upward(newest)
            outgoing.on_done = partial(self._history.on_done, newest)
        elif self._restoring:
            for message in self._restoring:
                outgoing = self._translator.upward(message) if message else None
                break
            else:
                if not self._outbound.is_idle:
                    return False
                self._restoring = None
                self._upstream.memory.facts.put(_RESTORING, 0)
        else:
            return False
        if outgoing:
            self._outbound.send(outgoing)
        return True

    def _retained_to_restore(self) -> Iterator[Message | None]:
        """A broker that has lost our session has probably lost our retained messages too."""
        node, export = self._node, Filters(self._upstream.settings.export)
        node.router.retainer.flush()
        for record in node.store.retained.scan():
            message = read_message(record, node.clock)
            is_spooled = self._spool.backlog.options_in(record, message.seq) >= 0
            is_theirs = stamp.came_from(message, self._translator.route)
            is_due = not (is_spooled or is_theirs or message.expired())
            yield in_full(node, message) if is_due and export.match(message.topic) else None
