"""Collects the health of the whole mesh, and serves it over HTTP if [web] asks."""

from functools import partial

from midge.core import unclaimed
from midge.errors import MidgeError
from midge_host.bridge.app import Bridge
from midge_host.common.errors import CommandError, Exit
from midge_host.health.collector import Collector
from midge_host.health.ledger import Ledger
from midge_host.health.report import CABLE, DOWNLINK, UPSTREAM, Link


async def install(bridge: Bridge) -> None:
    settings, web = bridge.settings, bridge.settings.web
    collector = None
    commands = bridge.broker.node.hooks.commands
    if settings.health is not False:
        ledger = Ledger(bridge.folder / "losses.json")
        collector = Collector(bridge.broker, partial(_complete_links, bridge, {}), ledger)
        commands["loss/seen_below"] = lambda request: ledger.mark_seen(
            request.get("node", str),
            request.get("kind", str),
            request.get("name", str),
            request.get("count", int),
        )
    commands["node/forget"] = lambda request: _forget(bridge, collector, request.get("name", str))
    if not web:
        return
    if not collector:
        raise CommandError("the status page needs health; remove health = false", Exit.USAGE)
    if (settings.users or settings.vpns) and not web.password:
        text = "the status page shows every message, so with users or VPNs it needs web.password"
        raise CommandError(text, Exit.USAGE)
    from midge_host.web.server import serving

    await bridge.on_stop.enter_async_context(serving(web, bridge.broker, collector))
    host = f"[{web.host}]" if ":" in web.host else web.host
    bridge.ready_notes.append(f"status page at http://{host}:{web.port}/")


def _complete_links(bridge: Bridge, last_board: dict[str, str], links: list[Link]) -> None:
    """Add what the core does not know: cables and upstream brokers. last_board is by device."""
    on_links = {child.link: name for name, child in bridge.downlinks.children.items()}
    absent = {link["name"]: link for link in links if link["kind"] == DOWNLINK and not link["up"]}
    for cable in bridge.cables:
        if cable.link in on_links:
            last_board[cable.device] = on_links[cable.link].decode()
        problem = cable.problem or "no Midge answers"
        if board := absent.get(last_board.get(cable.device, "")):  # Tell a fault once.
            board["problem"] = f"{cable.device}: {problem}" if not cable.link.up else None
        elif not cable.link.up:
            links.append(Link(name=cable.device, kind=CABLE, up=False, problem=problem))
    for upstream in bridge.upstreams:
        is_up = upstream.connected
        links.append(Link(name=upstream.name, kind=UPSTREAM, up=is_up, problem=upstream.problem))


def _forget(bridge: Bridge, collector: Collector | None, name: str) -> int:
    """Drop all that is kept for a board, and return how many messages were waiting for it."""
    spool = bridge.downlinks.children.get(name.encode())
    dropped = spool.backlog.count if spool else 0
    if spool:
        bridge.downlinks.forget(name.encode())
    bridge.keyring.forget(name)
    freed = {each.decode() for each in bridge.roster.forget(name.encode())}
    reports = [collector.forget(each) for each in freed | {name}] if collector else []
    if not (spool or freed or any(reports)):
        try:
            return unclaimed.forget(bridge.node.router, name)
        except MidgeError:
            raise MidgeError(f"the bridge knows no board or unclaimed backlog {name!r}") from None
    return dropped
