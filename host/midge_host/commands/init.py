"""`midge init`: writes a settings file to start from."""

import os
import secrets
import shlex
from pathlib import Path

import click

from midge_host.errors import CommandError


def _write_privately(path: Path, text: str) -> None:
    with open(path, "x", encoding="utf-8", opener=lambda p, f: os.open(p, f, 0o600)) as file:
        file.write(text)


@click.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--board", "model", metavar="MODEL", help="Such as pico-w or esp32.")
@click.option("--bridge", is_flag=True, help="Write a bridge's file, bridge.toml, instead.")
@click.option("--name", help="What the node is called in the mesh [a fresh name].")
@click.option("--ssid", metavar="NETWORK", help="Join this Wi-Fi network, instead of offering one.")
def command(
    config: Path | None, model: str | None, bridge: bool, name: str | None, ssid: str | None
) -> None:
    """Write a commented midge.toml, with fresh credentials.

    The users' passwords go into a private file beside it. Nothing is overwritten.

    \b
    Examples:
      midge init --board pico-w --name greenhouse --ssid "Home network"
      midge init --bridge
    """
    from midge_host.boards import load_board
    from midge_host.settings import templates
    from midge_host.settings.load import check_settings

    board = load_board(model) if model else None
    if bridge and (board or ssid):
        raise CommandError("--board and --ssid are for a board's file, not with --bridge", 2)
    if ssid and board and not board.has_wifi:
        raise CommandError(f"--ssid: {board.a_title} has no Wi-Fi", 2)
    name = name or ("bridge" if bridge else f"midge-{secrets.token_hex(2)}")
    check_settings({"name": name, "wifi": {"ssid": ssid} if ssid else None}, "init")

    path = config or Path("bridge.toml" if bridge else "midge.toml")
    private = path.with_name(f"{path.stem}.passwords")
    for file in (path, private):
        if file.exists():
            raise CommandError(f"{file} exists; move it away, or give another file name")
    passwords = {user: templates.fresh_password() for user in ("admin", "device")}
    if bridge:
        _write_privately(path, templates.for_bridge(name, passwords, private.name))
    else:
        _write_privately(path, templates.for_board(name, board, ssid, passwords, private.name))
    _write_privately(private, "".join(f"{user} {text}\n" for user, text in passwords.items()))

    step = ["midge", "bridge" if bridge else "flash"] + [str(path)] * bool(bridge or config)
    first = "set MIDGE_WIFI_PASSWORD, then " if ssid else ""
    click.echo(f"Wrote {path}, and its users' passwords to {private}.")
    if board and board.frozen:
        wifi = "Wi-Fi may need" if ssid else "Wi-Fi is off, as it may need"
        click.echo(f"{wifi} PSRAM or custom firmware on {board.a_title}: see docs/esp32.md.")
    click.echo(f"Next: {first}{shlex.join(step)}")
