"""Joins a bridge's flags, its settings file and its defaults."""

from collections.abc import Sequence
from pathlib import Path

from midge.settings import Address, normalise
from midge_host.common.errors import CommandError
from midge_host.common.paths import DATA
from midge_host.settings import NodeSettings
from midge_host.settings.health import Web
from midge_host.settings.links import Serial, Uart
from midge_host.settings.listeners import Listener
from midge_host.settings.load import load_settings
from midge_host.settings.local_admin import add_local_admin
from midge_host.settings.root import Settings, Store
from midge_host.settings.upstreams import Upstream

DEFAULT_PORT = 1884  # 1883 is likely to be the upstream broker's

# These replace the firmware's defaults, which suit a board.
_LIMITS = {
    "packet_bytes": 1 << 20,
    "buffer_bytes": 16 << 10,
    "burst_bytes": 16 << 10,
    "send_bytes": 64 << 10,
    "topic_bytes": 1024,
    "topic_levels": 64,
    "topic_aliases": 64,
    "window": 256,
    "turn_records": 256,
}


def bridge_settings(
    config: Path | None,
    devices: Sequence[str] = (),
    urls: Sequence[str] = (),
    port: int | None = None,
    store: Path | None = None,
    web: int | None = None,
) -> Settings:
    """Return the settings with nothing left open. Flags add to the file's lists."""
    try:
        settings = load_settings(config)
    except CommandError as error:  # By this code, a service knows not to start it again.
        raise CommandError(error.message, 2) from None
    downlinks = settings.downlinks or []
    has_pins = any(isinstance(each, Uart) for each in downlinks)
    if settings.board or settings.wifi or settings.uplink or has_pins:
        raise CommandError(
            f"{config} describes a board; `midge init --bridge` writes a bridge's", 2
        )

    settings.name = settings.name or "bridge"
    settings.downlinks = downlinks + [
        Serial(type="serial", device=device) for device in dict.fromkeys(devices) if device
    ]
    for url in urls:
        settings.upstreams.append(_upstream(url, {each.name for each in settings.upstreams}))
    if settings.listeners is None or (port and not settings.listeners):
        settings.listeners = [Listener(port=DEFAULT_PORT)]
    if port:
        settings.listeners[0].port = port
    if web:
        settings.web = (settings.web or Web()).model_copy(update={"port": web})

    settings.store = settings.store or Store()
    if not store and config and settings.store.path:
        store = config.parent / Path(settings.store.path).expanduser()
    settings.store.path = str((store or DATA / "bridge" / settings.name).absolute())
    return settings


def _upstream(url: str, taken: set[str]) -> Upstream:
    try:
        Address(url)
    except ValueError as error:
        raise CommandError(f"--upstream: {error}", 2) from None
    names = (f"upstream-{n}" if n > 1 else "upstream" for n in range(1, len(taken) + 2))
    return Upstream.model_validate({"url": url, "name": next(n for n in names if n not in taken)})


def for_bridge(settings: Settings) -> NodeSettings:
    """Return what the core is given. The bridge serves the links and the other listeners."""
    given = settings.for_broker()
    given |= {"role": "bridge", "downlinks": None, "watchdog": None}
    given["messaging"] = True  # `midge queue` shows the dead letters.
    core = normalise(given | {"limits": _LIMITS | given.get("limits", {})})
    add_local_admin(core)
    return core
