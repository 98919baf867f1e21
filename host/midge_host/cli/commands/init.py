"""`midge init`: writes a settings file to start from."""

import os
import re
import secrets
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from midge_host.common.errors import CommandError


@click.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--board", "model", metavar="MODEL", help="Such as pico-w or esp32.")
@click.option("--bridge", is_flag=True, help="Write a bridge's file, bridge.toml, instead.")
@click.option("--name", help="What the node is called in the mesh [a fresh name].")
@click.option("--ssid", metavar="NETWORK", help="Join this Wi-Fi network, instead of offering one.")
@click.option("--uplink", "parent", metavar="HOST", help="Call the bridge on this host over Wi-Fi.")
@click.option("--upstream", "url", metavar="URL", help="Call this broker, with no bridge between.")
def command(
    config: Path | None,
    model: str | None,
    bridge: bool,
    name: str | None,
    ssid: str | None,
    parent: str | None,
    url: str | None,
) -> None:
    """Write a commented midge.toml, with fresh credentials.

    The users' passwords go into a private file beside it. Nothing is overwritten.
    With --uplink, a bridge.toml that knows the board is written too.

    \b
    Examples:
      midge init --board pico-w --name greenhouse --ssid "Home network"
      midge init --board esp32 --ssid "Home network" --uplink 192.168.1.10
      midge init --board pico-w --ssid "Home network" --upstream mqtts://broker.example.com
      midge init --bridge
    """
    from midge_host.common.boards import load_board
    from midge_host.settings import templates
    from midge_host.settings.load import check_settings

    board = load_board(model) if model else None
    if bridge and (board or ssid or parent):
        raise CommandError("--board, --ssid and --uplink are for a board, not with --bridge", 2)
    if board and not board.has_wifi and (ssid or parent or url):
        flag = "--ssid" if ssid else "--uplink" if parent else "--upstream"
        raise CommandError(f"{flag}: {board.a_title} has no Wi-Fi", 2)
    if parent and url:
        raise CommandError("a board calls either a bridge (--uplink) or a broker (--upstream)", 2)
    if parent is not None and not (re.fullmatch(r"[A-Za-z0-9.-]+", parent) and (board or ssid)):
        raise CommandError("--uplink takes an IPv4 address or a name, with --board or --ssid", 2)
    name = name or ("bridge" if bridge else f"midge-{secrets.token_hex(2)}")
    check_settings({"name": name, "wifi": {"ssid": ssid} if ssid else None}, "init")
    needs_ca = url is not None and _check_upstream(url, bridge)

    path = config or Path("bridge.toml" if bridge else "midge.toml")
    step = shlex.join(
        ["midge", "bridge" if bridge else "flash", *[str(path)] * bool(bridge or config)]
    )
    if bridge:
        _write(path, partial(templates.for_bridge, name, upstream=url))
        return click.echo(f"Next: {step}")

    key = templates.fresh_password()
    template = partial(templates.for_board, name, board, ssid, parent=parent, key=key, upstream=url)
    _write(path, template)
    if parent:
        _introduce(name, key, path, parent)
    chores = {
        f"put your network's name in {path}, ": url and not ssid,
        f"save the broker's CA certificate as {path.with_name('ca.pem')}, ": needs_ca,
        "set MIDGE_WIFI_PASSWORD, then ": ssid or url,
    }
    click.echo(f"Next: {''.join(chore for chore, is_due in chores.items() if is_due)}{step}")


def _check_upstream(url: str, is_bridge: bool) -> bool:
    """Refuse a URL that the node could not call. Return whether it uses TLS."""
    from midge.errors import MidgeError
    from midge.settings import Address, normalise
    from midge_host.settings.load import check_settings

    try:
        check_settings({"upstreams": [{"url": url}]}, "--upstream")
        uses_tls = Address(url).uses_tls
        if not is_bridge:
            normalise({"upstreams": [{"url": url} | ({"ca_file": "ca.pem"} if uses_tls else {})]})
    except (CommandError, MidgeError) as error:
        raise CommandError(f"--upstream: {str(error).partition('url: ')[2] or error}", 2) from None
    return uses_tls


def _introduce(name: str, key: str, path: Path, parent: str) -> None:
    """Let the bridge know the board's key."""
    from midge_host.settings import templates

    bridge = path.with_name("bridge.toml")
    if any(file.exists() for file in (bridge, _passwords_beside(bridge))):
        click.echo(
            f'The bridge needs [[downlinks]] with type = "udp", and among its keys '
            f'"{name}" = the key in {path}.'
        )
    else:
        own_name = "bridge-1" if name == "bridge" else "bridge"
        _write(bridge, partial(templates.for_bridge, own_name, child=(name, key)))
        click.echo(f"On {parent}, run: {shlex.join(['midge', 'bridge', str(bridge)])}")


def _passwords_beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}.passwords")


def _write(path: Path, template: Callable[[dict[str, str], str], str]) -> None:
    from midge_host.settings.templates import fresh_password

    private = _passwords_beside(path)
    for file in (path, private):
        if file.exists():
            raise CommandError(f"{file} exists; move it away, or give another file name")
    passwords = {user: fresh_password() for user in ("admin", "device")}
    _write_privately(path, template(passwords, private.name))
    _write_privately(private, "".join(f"{user} {text}\n" for user, text in passwords.items()))
    click.echo(f"Wrote {path}, and its users' passwords to {private}.")


def _write_privately(path: Path, text: str) -> None:
    with open(path, "x", encoding="utf-8", opener=lambda p, f: os.open(p, f, 0o600)) as file:
        file.write(text)
