"""What the bridge knows about one upstream broker. It outlives each connection."""

from pathlib import Path

from midge.broker import Broker
from midge_host.settings.upstreams import Upstream
from midge_host.upstream.culprit import CulpritSearch
from midge_host.upstream.history import History
from midge_host.upstream.memory import Memory
from midge_host.upstream.presence import Presence
from midge_host.upstream.spools import Spool
from midge_host.upstream.translation import Outgoing, Translator


class UpstreamState:
    def __init__(
        self, broker: Broker, settings: Upstream, spool: Spool, presence: Presence, folder: Path
    ) -> None:
        self.broker = broker
        self.settings = settings
        self.name = settings.name
        self.forwarder = spool
        self.presence = presence
        self.memory = spool.memory = Memory(folder, settings.name)
        self.client_id = settings.client_id or self.memory.client_id
        self.translator = Translator(settings, broker.node, self.memory.bridge_id)
        self.culprit_search = CulpritSearch()
        self.history = None
        self.is_in_ring = False  # What goes up has been seen to come back.
        if settings.preset:
            pending = self.memory.pending
            self.history = History(broker.node, spool.backlog, pending, settings.history_after)
        broker.node.hooks.on_close.append(self.memory.close)

    def status(self, node: str, is_online: bool | None) -> Outgoing:
        """Return a node's presence message; None clears it."""
        payload = {True: b"online", False: b"offline", None: b""}[is_online]
        return self.translator.own_retained(f"midge/{node}/status", payload)
