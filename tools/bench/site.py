"""A whole site on the 32-bit unix port: built, used, power-cycled and checked, in a given heap."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from midge_host.common.boards import Board
from midge_host.common.waiting import wait_until
from midge_host.settings.passwords import hash_password
from midge_host.sim.simulator import SIMULATOR_BYTES
from tools.bench import DEVICE
from tools.bench.frozen import frozen32
from tools.kit import packets
from tools.kit.processes import Node
from tools.kit.sockets import RawClient
from tools.unix32 import micropython32

KINDS = b"temperature", b"humidity", b"battery", b"state", b"power"
_SPOOLED_BYTES_MAX = 64 << 10
_SPURT = 256  # messages between two looks at the spool


@dataclass(frozen=True)
class Site:
    """The defaults are the reference site."""

    clients: int = 8
    subscriptions: int = 200
    retained: int = 1000  # of 100 bytes
    queued: int = 2000  # of 64 bytes, for an absent session
    absent: int = 1  # persistent sessions
    store_bytes: int = 512 << 10
    uplink: bool = True  # a serial one, with a bridge at the far end
    frozen: bool = False  # into the interpreter, as `midge flash` does it
    settings: dict[str, Any] = field(default_factory=dict)
    login: tuple[str, str] | None = None
    at_once: int = 1  # clients that subscribe at the same moment
    held_bytes: int = 0  # of an unfinished packet, from every client at once


def with_users(site: Site) -> Site:
    """Return the site with a user who has rules, as `midge init` sets a board up."""
    login = "site", "correct horse"
    user = {"name": login[0], "password": hash_password(login[1])}
    rules = {"publish": ["#"], "subscribe": ["#"]}
    settings = site.settings | {"users": [user | rules]}
    return replace(site, settings=settings, login=login)


def on_board(board: Board) -> tuple[Site, int]:
    """Return an empty site as `midge init` and `midge flash` leave a board, and its heap."""
    limits = {"clients": board.clients} if board.has_wifi else {}
    site = Site(store_bytes=2 << 20, frozen=board.frozen, settings={"limits": limits})
    return with_users(site), board.heap_bytes + board.psram_bytes + SIMULATOR_BYTES


def measured_limits(site: Site, heap: int) -> dict[str, int]:
    with running(site, heap) as board:
        return limits_of(board, site)


def limits_of(board: Node, site: Site) -> dict[str, int]:
    with closing(RawClient(board.port, "a", 5, site.login)) as client:
        client.subscribe(b"probe/answer")
        client.send(client.publication(b"probe/ask", b"limits"))
        limits: dict[str, int] = json.loads(client.receive().payload)
    return limits


def with_tables(site: Site, limits: dict[str, int]) -> Site:
    """Return the site with so much in each table at once, and none of its clients persistent."""
    return replace(
        site,
        clients=limits["clients"],
        subscriptions=limits["subscriptions"] - 6,  # The node and its parent have a few.
        retained=limits["retained"],
        absent=limits["sessions"],
        queued=200,
        at_once=limits["clients"],
        held_bytes=limits["buffer_bytes"],
    )


def state_topic(number: int) -> bytes:
    return b"home/room%d/device%d/%s" % (number // 40, number // 5, KINDS[number % 5])


def publish_all(
    client: RawClient, messages: list[tuple[bytes, bytes]], retain: bool = False
) -> None:
    """Publish at QoS 1, a few at a time, and see each acknowledged."""
    for start in range(0, len(messages), 8):
        batch = list(enumerate(messages[start : start + 8], 1))
        client.send(b"".join(client.publication(*message, n, retain) for n, message in batch))
        for number, _ in batch:
            client.expect_acknowledgement(number)


def receive_all(client: RawClient, count: int) -> list[tuple[bytes, bytes]]:
    messages = []
    for _ in range(count):
        message = client.receive()
        client.send(message.answer())
        messages.append((message.topic, message.payload))
    return messages


def heap_in_use(client: RawClient) -> int:
    """Ask the probe, through a client that subscribes to its answers and expects nothing else."""
    client.send(client.publication(b"probe/ask", b""))
    used, counters = json.loads(client.receive().payload)
    if short := [name for name in counters if "memory" in name or name == "heap/short"]:
        raise ConnectionError(f"the broker ran out of heap: {short}")
    return int(used)


def let_uplink_catch_up(client: RawClient) -> None:
    """Wait for a bridge that is short of CPU time, or its spool would fill and refuse messages."""

    def has_caught_up() -> bool:
        client.send(client.publication(b"probe/ask", b"spooled"))
        return int(client.receive().payload) < _SPOOLED_BYTES_MAX

    wait_until(has_caught_up, "the uplink's spool to drain")


@contextmanager
def running(site: Site, heap: int) -> Iterator[Node]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags: list[object] = ["--store-size", site.store_bytes, "--app", DEVICE / "probe.py"]
        flags += ["--serial", folder / "cable"] * site.uplink
        flags += ["--micropython", frozen32() if site.frozen else micropython32()]
        board = Node("sim", folder / "board", "--heap", heap, *flags, settings=site.settings)
        stack.enter_context(board)
        if site.uplink:
            stack.enter_context(Node("bridge", folder / "bridge", "--device", folder / "cable"))
        try:
            yield board
        except OSError as error:
            raise ConnectionError(f"{error}\n{board.output}") from error


@contextmanager
def connected(site: Site, port: int) -> Iterator[list[RawClient]]:
    """Connect the site's clients, half with MQTT 5, and subscribe them. The first can probe."""
    with ExitStack() as stack:
        clients = [
            stack.enter_context(closing(RawClient(port, f"client-{n}", 5 - n % 2, site.login)))
            for n in range(site.clients)
        ]
        clients[0].subscribe(b"probe/answer")
        # The probe has two, each absent session one, and the uplink and the final scan theirs.
        wishes = []
        for number in range(site.subscriptions - site.absent - 4):
            device = state_topic(number * 5).rpartition(b"/")[0]
            ending = (b"/set", b"/set/#")[number % 2]
            wishes.append((clients[number % site.clients], device + ending))
        for start in range(0, len(wishes), site.at_once):
            batch = wishes[start : start + site.at_once]
            for client, topic_filter in batch:
                client.send(packets.subscribe(client.version, [topic_filter]))
            for client, topic_filter in batch:
                client.expect_grant(topic_filter, 1)
        yield clients


def _strain(clients: list[RawClient], size: int) -> None:
    """Have every client hold a packet's worth of the broker's heap, then pass it a large one."""
    large = [client.publication(b"strain", bytes(size - 16), 1) for client in clients]
    for client, packet in zip(clients[1:], large[1:], strict=True):
        client.send(packet[:-1])
    heap_in_use(clients[0])
    publish_all(clients[0], [(b"strain", bytes(32 * 1024))])
    for client, packet in zip(clients[1:], large[1:], strict=True):
        client.send(packet[-1:])
        client.expect_acknowledgement(1)


def exercise(site: Site, heap: int) -> int:
    """Return the heap in use with the site in place. Raises OSError if anything goes missing."""
    states = [(state_topic(n), b"%100d" % n) for n in range(site.retained)]
    events = [(b"log/meter/%d" % (n % 10), b"%64d" % n) for n in range(site.queued)]
    with running(site, heap) as board:
        for number in range(site.absent):
            with closing(RawClient(board.port, f"absent-{number}", 5, site.login, True)) as absent:
                absent.subscribe(b"other/%d/#" % number if number else b"log/#", 1)
                absent.disconnect()
        with connected(site, board.port) as clients:
            for client, messages, retain in (
                (clients[0], states, True),
                (clients[-1], events, False),
            ):
                for start in range(0, len(messages), _SPURT):
                    publish_all(client, messages[start : start + _SPURT], retain)
                    let_uplink_catch_up(clients[0])
            used = heap_in_use(clients[0])
            if site.held_bytes:
                _strain(clients, site.held_bytes)
        board.power_cycle()
        with connected(site, board.port) as clients:
            clients[0].subscribe(b"home/+/+/+", 1)
            found = receive_all(clients[0], site.retained)
            clients[-1].disconnect()
            with closing(RawClient(board.port, "absent-0", 5, site.login, True)) as absent:
                if receive_all(absent, site.queued) != events or sorted(found) != sorted(states):
                    raise ConnectionError("messages are missing or wrong")
                heap_in_use(clients[0])
    return used
