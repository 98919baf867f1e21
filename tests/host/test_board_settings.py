"""A node checks its own settings, by the same keys as the settings file's schema."""

import json
import os
import subprocess
from typing import Annotated, get_args, get_origin

import pytest

from midge import Broker, MidgeError
from midge.limits import Limits
from midge.settings import SCHEMA, normalise
from midge_host.settings.fields import Section
from midge_host.settings.root import Settings
from midge_host.settings.upstreams import BRIDGE_ONLY
from midge_host.sim import runtimes

USER = {"name": "ann", "password": "pbkdf2-sha256:1:00:00"}
MISTAKES = [
    ({"lisenters": []}, "lisenters: unknown key; use name, "),
    ({"listeners": [{}, {"admin": True}]}, "listeners[2].admin: unknown key; use host, port"),
    ({"listeners": {"port": 1883}}, "listeners: must be a list"),
    ({"listeners": [1883]}, "listeners[1]: must be a dict"),
    ({"listeners": [{"port": "1883"}]}, "listeners[1].port: must be a whole number"),
    ({"listeners": [{"port": 70000}]}, "port: is 70000, but must be at most 65535"),
    ({"listeners": [{"anonymous": "no"}]}, "anonymous: must be True or False"),
    ({"listeners": [{"host": "192.0.2.1"}]}, "listeners[1]: 192.0.2.1 is open to the network"),
    ({"limits": {"turn_records": 0}}, "limits.turn_records: is 0, but must be at least 1"),
    ({"limits": {"clients": True}}, "limits.clients: must be a whole number"),
    ({"uplink": {"when_full": "drop-oldest"}}, "must be one of skip, refuse, drop_oldest"),
    ({"uplink": {"export": "a/#"}}, "uplink.export: must be a list"),
    ({"uplink": {"export": ["a/#/b"]}}, "uplink.export[1]: "),
    ({"uplink": {"via": [{"type": "usb"}]}}, "uplink.via[1].type: must be one of console, uart"),
    ({"uplink": {"via": [{"type": "uart", "id": 0}]}}, "uplink.via[1].tx: missing"),
    ({"downlinks": [{"type": "udp", "keys": {"a": "hunter2"}}]}, "keys.a: has 7 bytes"),
    ({"wifi": {"access_point": {"ssid": "a", "pasword": "hunter2"}}}, "point.pasword: unknown"),
    ({"wifi": {"ssid": "a", "ntp": "time.example:x"}}, "ntp: must be HOST or HOST:PORT"),
    ({"queues": [{"name": "q", "vpn": "b"}]}, "queues[1]: there is no VPN called b"),
    ({"users": [USER, USER]}, "users: give each a name of its own"),
    ({"name": "a/b"}, "name: use up to 32 letters"),
    ({"web": {}}, "web: only `midge bridge` has this"),
    ({"upstreams": [{"url": "mqtt://me:hunter2"}]}, "upstreams[1].url: write it as mqtt://"),
    ({"upstreams": [{"url": "wss://a"}]}, "only a bridge speaks WebSocket"),
    ({"upstreams": [{"url": "mqtts://me:hunter2@a"}]}, "mqtts:// needs a ca_file"),
    ({"upstreams": [{"url": "mqtt://a"}], "uplink": {}}, "only the root of a mesh"),
    (
        {"upstreams": [{"url": "mqtt://a", "rewrite": [{"local": "a", "remote": ""}]}]},
        "need a remote prefix of their own",
    ),
]


@pytest.mark.parametrize(("settings", "cause"), MISTAKES)
def test_a_mistake_is_named_before_the_store_is_opened(settings, cause, tmp_path):
    with pytest.raises(MidgeError) as refusal:
        Broker(settings | {"store": {"path": str(tmp_path / "store")}})
    assert cause in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
    assert not os.listdir(tmp_path)


def test_micropython_names_the_same_mistakes():
    program = f"""
from midge.settings import MidgeError, normalise
for settings, _ in {MISTAKES!r}:
    try:
        normalise(settings)
    except MidgeError as error:
        print(error)
"""
    command = [runtimes.micropython(), "-c", program]
    said = subprocess.check_output(command, env=runtimes.micropython_environment(), text=True)
    for line, (_, cause) in zip(said.splitlines(), MISTAKES, strict=True):
        assert cause in line


def test_normalising_fills_in_the_defaults_and_leaves_the_given_dict_alone():
    text = '{"wifi": {"ssid": "shed", "ntp": "time.example"}, "listeners": [{}], "downlinks": []}'
    given = json.loads(text)
    settings = normalise(given)
    assert (settings["role"], settings["ntp"]) == ("board", "time.example")
    assert settings["listeners"] == [{"host": "127.0.0.1", "port": 1883}]
    assert given == json.loads(text)
    assert normalise(settings) == settings


def keys_on_a_board(rule, prefix=""):
    if rule[0] == "list":
        yield from keys_on_a_board(rule[1], prefix)
    elif rule[0] == "by type":
        for kind, table in rule[1:]:
            yield from keys_on_a_board(table, f"{prefix}{kind}.")
    elif rule[0] == "table":
        for key, inner in rule[2:]:
            yield prefix + key
            yield from keys_on_a_board(inner, f"{prefix}{key}.")


def keys_in_a_file(kind, prefix=""):
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
        fields = dict(kind.model_fields)
        if "type" in fields:
            prefix += get_args(fields.pop("type").annotation)[0] + "."
        for key, field in fields.items():
            yield prefix + (field.alias or key)
            yield from keys_in_a_file(field.annotation, f"{prefix}{key}.")
    for inner in get_args(kind)[: 1 if get_origin(kind) is Annotated else None]:
        yield from keys_in_a_file(inner, prefix)


def test_the_board_and_the_file_have_the_same_keys():
    board, file = set(keys_on_a_board(SCHEMA)), set(keys_in_a_file(Settings))
    made = {"role", "ntp", "uplink.via.link.link", "downlinks.link.link", "downlinks.udp.old_keys"}
    assert board - file == made
    bridge_only = ("web", "zeromq", "listeners.tls.", *(f"upstreams.{k}" for k in BRIDGE_ONLY))
    assert {key for key in file - board if not key.startswith(bridge_only)} == set()
    numbers = [name for name, value in vars(Limits).items() if type(value) is int]
    limits = {f"limits.{name}" for name in numbers if not name.startswith("__")}
    assert limits == {key for key in board if key.startswith("limits.")}
