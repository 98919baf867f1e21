"""Puts a bridge together and runs it: the broker core, the boards' links and the upstreams.

Everything runs on one asyncio loop. Whatever is started is stopped again, last first.
"""

import asyncio
import logging
import signal
import sys
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from midge.broker import Broker
from midge.clock import EPOCH
from midge.mesh.downlinks import Downlinks
from midge.mesh.peer import Peer
from midge.settings import Address
from midge_host.bridge.cables import Cable
from midge_host.bridge.keys import Keyring
from midge_host.bridge.udp import UdpPort
from midge_host.bridge.usb import UsbFollower
from midge_host.common.errors import printable
from midge_host.health.roster import Roster
from midge_host.settings.for_bridge import for_bridge
from midge_host.settings.links import Serial, UdpChildren
from midge_host.settings.root import Settings
from midge_host.settings.upstreams import BRIDGE_ONLY
from midge_host.upstream.connector import Connector
from midge_host.upstream.migration import take_over_notes
from midge_host.upstream.spools import open_waiting_spool

_FAREWELL_SECONDS = 0.05

log = logging.getLogger("midge")


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Boards and brokers choose some of this text, and must not drive the terminal.
        return f"{time.strftime('%H:%M:%S')} {printable(record.getMessage())}"


def log_to_stdout() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)


class Bridge:
    """Use as `async with Bridge(settings) as bridge: await bridge.serve()`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cables: list[Cable] = []
        self.udp_ports: list[UdpPort] = []
        self.upstreams: list[Connector] = []
        self.ready_notes: list[str] = []  # These follow the word "ready" in the log.
        self.on_stop = AsyncExitStack()
        self._tasks: set[asyncio.Task[object]] = set()
        self._turns: asyncio.Task[object] | None = None
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Bridge:
        try:
            self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._turns and not self._turns.done():
            await self._leave_neighbours()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.on_stop.aclose()  # The broker goes last, as everything else writes to it.
        if self._turns:
            await asyncio.wait([self._turns])

    def _start(self) -> None:
        loop, settings = asyncio.get_running_loop(), self.settings
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier = signal.signal(number, lambda *_: loop.call_soon_threadsafe(self.stop))
            self.on_stop.callback(signal.signal, number, earlier)

        core = for_bridge(settings)
        self.broker = broker = Broker(dict(core))
        self.on_stop.callback(broker.close)
        self.node = node = broker.node
        node.log = lambda text: log.warning("%s", text.removeprefix("midge: "))
        # A computer sleeps, and learns the time late after a boot.
        node.hooks.chores.append(self._follow_the_clock)

        self.folder = folder = Path(core["store"]["path"])
        for table, upstream in zip(core.get("upstreams", ()), settings.upstreams, strict=True):
            take_over_notes(node, folder, table["name"], table["prefix"])
            self.upstreams.append(
                Connector(broker, table | upstream.model_dump(include=BRIDGE_ONLY))
            )
        self.spools = open_waiting_spool(node, [each.forwarder for each in self.upstreams])
        self.downlinks = Downlinks(node)
        self.downlinks.on_change = self._report_board
        self.roster = Roster(node)

        usb = UsbFollower()
        for downlink in settings.downlinks or ():
            if isinstance(downlink, UdpChildren):
                self.udp_ports.append(port := UdpPort(downlink, self.downlinks.attach, broker))
                self.on_stop.callback(port.close)
                self.ready_notes.append(f"boards on UDP {downlink.host}:{downlink.port}")
            elif isinstance(downlink, Serial):
                self.cables.append(Cable(downlink.device, downlink.baud, usb, broker.wake))
                self.downlinks.attach(self.cables[-1].link)
            else:  # Only the two carriers above need the host's own libraries.
                broker.open_carriers(
                    [downlink.model_dump(exclude_none=True)], self.downlinks.attach
                )
        self.keyring = Keyring(folder / "keys.json", node, self.udp_ports)
        self.ready_notes[:0] = [
            f"MQTT on {each['host']}:{each['port']}" for each in core["listeners"]
        ]
        self.ready_notes.append(f"store in {folder}")

    async def serve(self) -> None:
        """Run until a signal or stop(). Raise whatever one of the tasks raises."""
        self._turns = self._watch(self.broker.serve())
        for cable in self.cables:
            self.spawn(cable.run())
        for upstream in self.upstreams:
            upstream.dial = partial(self._dial, upstream)
        await self._ended

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Run work until the bridge stops. If it raises, the bridge stops with that error."""
        task = self._watch(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def stop(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def _watch(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        def check(task: asyncio.Task[object]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._ended.done():
                self._ended.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def _dial(self, upstream: Connector, address: Address) -> None:
        self.spawn(upstream.visit(address))

    async def _leave_neighbours(self) -> None:
        """Tell them that we are going, so that boards spool their Direct messages from now on."""
        for upstream in self.upstreams:
            upstream.leave()
        for child in self.downlinks.children.values():
            if isinstance(child.connection, Peer):
                child.connection.close()
        self.broker.wake()
        await asyncio.sleep(_FAREWELL_SECONDS)

    def _follow_the_clock(self) -> None:
        clock = self.node.clock
        if abs(EPOCH + clock.date() - time.time()) > 2:
            clock.set_time(int(time.time()))

    def _report_board(self, name: bytes, is_online: bool) -> None:
        self.keyring.note_keys()  # The power may fail before the next second.
        log.info("board %s is %s", name.decode(), "connected" if is_online else "away")
