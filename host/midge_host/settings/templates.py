"""The commented settings files that `midge init` writes. Each works as it is."""

import json
import secrets

from midge_host.common.boards import Board
from midge_host.settings.passwords import hash_password


def fresh_password() -> str:
    return secrets.token_hex(12)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _commented(text: str) -> str:
    return "\n".join(line and f"# {line}" for line in text.split("\n"))


def _users(passwords: dict[str, str], passwords_file: str) -> str:
    return f"""\
# The passwords are in {_quoted(passwords_file)}. `midge passwd` makes the hash of a new one.
[[users]]
name = "admin"
password = "{hash_password(passwords["admin"])}"
admin = true

[[users]]
name = "device"
password = "{hash_password(passwords["device"])}"
publish = ["#"]
subscribe = ["#"]
"""


def _network(name: str, ssid: str | None, more: str = "") -> str:
    station = f"""\
[wifi]
ssid = {_quoted(ssid or "your network")}
password = {{ env = "MIDGE_WIFI_PASSWORD" }}  # or the password itself, in quotes{more}"""
    own_network = f"""\
{_commented(station)}

[wifi.access_point]  # the board's own network; remove this if it joins yours
ssid = "{name}"
password = "{fresh_password()}\""""
    return f"""\
{station if ssid else own_network}

[[listeners]]  # MQTT, for the users below
host = "0.0.0.0"
port = 1883
"""


def _uplink(parent: str | None, key: str, has_network: bool) -> str:
    udp = f'{{ type = "udp", host = {_quoted(parent or "192.168.1.10")}, key = "{key}" }}'
    via = 'via = [{ type = "console" }]  # the USB cable'
    if parent:
        via = f'via = [\n    {udp},\n    {{ type = "console" }},  # the USB cable\n]'
    elif has_network:
        via += f"\n# Over Wi-Fi, put this first in the list: {udp}"
    return f"""\
[uplink]  # to `midge bridge`; events wait in flash while it is away
{via}
export = ["#"]
# when_full = "drop_oldest"  # otherwise a full spool takes nothing new, and stops nothing else
"""


def _upstream(url: str) -> str:
    certificates = """\
ca_file = "ca.pem"  # the certificate of the authority that signed the broker's
# cert_file = "board.pem"  # if the broker asks for the board's own certificate
# key_file = "board.key"
"""
    return f"""\
# Events wait in flash while this broker is away. One that it refuses becomes a dead letter, which
# `midge queue` can show and requeue if messaging is on.
[[upstreams]]
url = {_quoted(url)}
{certificates * url.lower().startswith("mqtts:")}\
# username = "midge"
# password = {{ env = "MIDGE_UPSTREAM_PASSWORD" }}
export = ["#"]
# when_full = "drop_oldest"  # otherwise a full spool takes nothing new, and stops nothing else
"""


def for_board(
    name: str,
    board: Board | None,
    ssid: str | None,
    passwords: dict[str, str],
    passwords_file: str,
    parent: str | None,
    key: str,
    upstream: str | None,
) -> str:
    """With `parent`, the board calls the bridge on that host over UDP, and proves itself by key.

    With `upstream`, it calls the broker at that URL and has no bridge.
    """
    has_network = bool(ssid or (board and board.has_wifi))
    if upstream:
        network = _network(name, ssid or "your network", '\nntp = "pool.ntp.org"  # for the date')
    elif has_network:
        network = _network(name, ssid)
    elif board:
        network = "# This board has no network. `midge proxy` offers it as a local MQTT port.\n"
    else:
        network = "# On a board with Wi-Fi:\n" + _commented(_network(name, "your network"))
    model = f'board = "{board.name}"' if board else '# board = "pico-w"  # found by `midge flash`'
    return f"""\
# One Midge board. `midge flash` installs these settings, and `midge sim FILE` tries them out.
name = "{name}"
{model}
# messaging = true  # queues, requests and replay, for about 11 kB of heap

{network}
{_users(passwords, passwords_file)}
{_upstream(upstream) if upstream else _uplink(parent, key, has_network)}
# [store]
# size = "512k"  # by default, most of the free flash
"""


def for_bridge(
    name: str,
    passwords: dict[str, str],
    passwords_file: str,
    child: tuple[str, str] | None = None,
    upstream: str | None = None,
) -> str:
    """`child` is the name and key of a board that calls over UDP."""
    board, key = child or ("greenhouse", fresh_password())
    udp = f'[[downlinks]]\ntype = "udp"\nkeys = {{ {_quoted(board)} = "{key}" }}'
    broker = f"[[upstreams]]\nurl = {_quoted(upstream or 'mqtt://localhost:1883')}"
    return f"""\
# One Midge bridge. Run it with `midge bridge FILE`.
name = "{name}"

[[listeners]]  # the bridge's own MQTT port
host = "127.0.0.1"
port = 1884

{_users(passwords, passwords_file)}
# A board on a cable. `--device PORT` does the same.
# [[downlinks]]
# type = "serial"
# device = "/dev/ttyACM0"

# Boards on Wi-Fi. Each has the same key in its own [uplink].
{udp if child else _commented(udp)}

# Until there is an upstream broker, events wait on this computer's disk.
{broker if upstream else _commented(broker)}
# username = "midge"
# password = {{ env = "MIDGE_UPSTREAM_PASSWORD" }}

# [web]  # the status page and metrics
# port = 8080
"""
