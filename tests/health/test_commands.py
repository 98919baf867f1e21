"""pub, sub, status and their shared client, against the firmware on the unix port."""

import json
import os
import subprocess
import sys

import cbor2
import pytest

from midge_host.cli.client import carriers
from midge_host.cli.client.options import wire_filter
from midge_host.common.errors import Exit
from midge_host.common.payloads import render
from midge_host.settings.passwords import hash_password
from tools.kit.processes import free_port, run_midge, wait_until

HOSTILE = "\x1b[2J\x9b31m\r\u202e[bold]x"


@pytest.mark.parametrize(
    ("payload", "style", "shown"),
    [
        ("21.5 °C".encode(), "auto", "21.5 °C"),
        (b"a\nb\x1b[0m", "auto", r"a\nb\x1b[0m"),
        (cbor2.dumps({"t": 1.5, 2: b"\1"}), "auto", '(cbor) {"t": 1.5, "2": "01"}'),
        (b"\xf5", "auto", "(hex) f5"),
        (b"\xf5", "cbor", "true"),
        (cbor2.dumps(["\x9b"]), "cbor", r'["\x9b"]'),
        (b'{"a":  NaN}', "json", '{"a": "nan"}'),
        (b"[" * 5000, "json", "(text) " + "[" * 5000),
        (b"\xff", "text", "(hex) ff"),
        (b"hi", "hex", "6869"),
        ("👩\u200d🌾 2\xa0m".encode(), "auto", "👩\u200d🌾 2\xa0m"),
        ("a\u200db\u202e\u2066\u2028".encode(), "auto", r"a\u200db\u202e\u2066\u2028"),
    ],
    ids=range(12),
)
def test_payloads_display_as_one_safe_line(payload, style, shown):
    assert render(payload, style) == shown


def test_filters_take_either_spelling():
    assert wire_filter("$share/g/a/>") == "$share/g/$smf/a/>"
    spelled = ["a/+/#", "a/*", "+/b*/>", "!a/+", "$smf/a/>"]
    assert [*map(wire_filter, spelled)] == [
        "a/+/#",
        "$smf/a/*",
        "$smf/*/b*/>",
        "$smf/!a/*",
        spelled[4],
    ]


def test_pub_and_sub(start, midge, connect):
    at = ("--port", start("sim", settings="limits.packet_bytes = 65536").port)
    listener = connect(at[1])
    listener.subscribe("#")
    assert midge("pub", "a/text", HOSTILE, "--retain", *at).exit_code == 0
    assert midge("pub", "a/cbor", '{"n": 1}', "--encode", "cbor", "--retain", *at).exit_code == 0
    assert (
        midge("pub", "a/hex", "00ff", "--encode", "hex", "--qos", 2, "--retain", *at).exit_code == 0
    )
    assert run_midge("pub", "b", "--lines", *at, input="1\r\n\n2").returncode == 0
    listener.wait_for(5)
    assert listener.payloads == [HOSTILE.encode(), cbor2.dumps({"n": 1}), b"\0\xff", b"1", b"2"]

    shown = midge("sub", "a/>", "!a/hex", "--count", 2, *at).stdout
    assert sorted(shown.splitlines()) == [
        'a/cbor (cbor) {"n": 1}',
        r"a/text \x1b[2J\x9b31m\r\u202e[bold]x",
    ]
    line = midge("sub", "a/text", "--count", 1, "--json", *at).stdout
    assert line.strip().isprintable()
    assert json.loads(line) == {
        "topic": "a/text", "payload": HOSTILE, "format": "text", "qos": 1, "retained": True
    }  # fmt: skip

    assert midge("sub", "a/#", "--new", "--seconds", 0.1, *at).exit_code == Exit.NOTHING
    assert midge("pub", "$SYS/x", 1, *at).exit_code == Exit.DENIED
    assert midge("pub", "a/+", 1, *at).exit_code == Exit.USAGE
    assert midge("pub", "a", "{", "--encode", "json", *at).exit_code == Exit.USAGE
    assert midge("pub", "a", "x" * 1_100_000, *at).exit_code == Exit.FAILED
    assert midge("sub", "--seconds", "nan", *at).exit_code == Exit.USAGE
    assert midge("sub", "a/#/b", *at).exit_code == Exit.USAGE


@pytest.mark.parametrize("size", [400, 700])  # the second leaves it under 95% full
def test_a_full_backlog_is_explained(start, midge, connect, size):
    at = ("--port", start("sim", settings="limits.backlog_percent = 1\nstore.size = '256k'").port)
    with connect(at[1], "[red]gone", persistent=True) as absent:
        absent.subscribe("a")
    assert midge("status", *at).stdout.endswith("All is well.\n")
    refused = wait_until(lambda: midge("pub", "a", "x" * size, *at).exit_code)
    assert refused == Exit.FULL

    for command in ("status", "doctor"):
        result = midge(command, *at)
        assert result.exit_code == Exit.UNWELL
        assert "session '[red]gone' is" in result.stdout
        assert "Reconnect that client" in result.stdout
    [node] = json.loads(midge("status", "--json", *at).stdout)["nodes"]
    assert node["counters"]["dropped/backlog_full"] == node["lost"] == 1
    assert node["backlogs"][0]["count"] == node["queued"] == node["received"] - 1


def test_a_full_backlog_does_not_end_a_stream_of_lines(start, connect):
    port = start("sim", settings="limits.backlog_percent = 1\nstore.size = '256k'").port
    with connect(port, "gone", persistent=True) as absent:
        absent.subscribe("a")
    lamp = connect(port)
    lamp.subscribe("a")
    result = run_midge("pub", "a", "--lines", "--port", port, input=("x" * 400 + "\n") * 10)
    assert result.returncode == Exit.FULL and "message 10: " in result.stderr
    assert len(lamp.wait_for(10)) == 10


def test_logins_and_who_may_see_health(start, midge, monkeypatch):
    user = f'[[users]]\npassword = "{hash_password("secret")}"\n'
    users = f'{user}name = "root"\nadmin = true\n{user}name = "lamp"\nsubscribe = ["#"]\n'
    at = ("--port", start("sim", settings=users).port)
    assert midge("status", "--user", "root", *at).exit_code == Exit.USAGE  # and no prompt
    monkeypatch.setenv("MIDGE_PASSWORD", "secret")
    assert midge("status", "--user", "root", *at).exit_code == 0
    assert midge("status", "--user", "lamp", "--timeout", 2, *at).stdout == ""
    assert midge("pub", "$admin/x", "--user", "lamp", *at).exit_code == Exit.DENIED
    assert midge("status", *at).exit_code == Exit.DENIED


def test_the_usual_ports_are_tried_in_turn(start, midge, monkeypatch):
    closed = free_port()
    monkeypatch.setattr(carriers, "LOCAL_PORTS", (closed,))
    result = midge("status")
    assert result.exit_code == Exit.UNREACHABLE
    assert result.stderr.startswith(f"midge: nothing listens on 127.0.0.1:{closed}; start")
    monkeypatch.setattr(carriers, "LOCAL_PORTS", (closed, start("sim").port))
    assert midge("status").exit_code == 0


def test_commands_reach_a_board_on_its_cable_and_through_the_bridge(start, midge, tmp_path):
    cable = tmp_path / "cable"
    board = start("sim", "--serial", cable, settings='name = "shed"')
    assert midge("pub", "level", "x" * 5000, "--retain", "--device", cable).exit_code == 0
    assert midge("status", "--device", cable).stdout.startswith("shed ")

    at = ("--port", start("bridge", "--device", cable).port)

    def heard():
        return [node["name"] for node in json.loads(midge("status", "--json", *at).stdout)["nodes"]]

    wait_until(lambda: heard() == ["bridge", "shed"], "the board's report")
    assert midge("status", "--device", cable, *at).stdout.startswith("shed ")
    assert midge("pub", "big", "y" * 5000, "--retain", "--node", "shed", *at).exit_code == 0
    assert midge("sub", "big", "--count", 1, "--node", "shed", *at).stdout == f"big {'y' * 5000}\n"
    assert "there is shed" in midge("status", "--node", "barn", *at).stderr

    busy = midge("doctor", "--device", cable, "--port", free_port())
    assert busy.exit_code == Exit.UNWELL
    assert "midge bridge (process" in busy.stdout

    assert "unplug it first" in midge("forget", "shed", "--yes", *at).stderr
    board.kill()
    wait_until(lambda: midge("forget", "shed", "--yes", *at).exit_code == 0, "the link to fall")
    assert heard() == ["bridge"]


def test_a_board_on_udp_checks_the_user_that_its_bridge_does_not_have(start, midge, monkeypatch):
    link = f'type = "udp", host = "127.0.0.1", port = {free_port()}'
    key = '"a key that is long enough"'
    at = ("--port", start("bridge", settings=f"downlinks = [{{ {link}, keys.esp = {key} }}]").port)
    board = f"""
        name = "esp"
        messaging = true
        uplink.via = [{{ {link}, key = {key} }}]
        users = [{{ name = "root", admin = true, password = "{hash_password("secret")}" }}]
    """
    start("sim", settings=board)
    at += ("--node", "esp")
    wait_until(lambda: midge("status", *at).exit_code == 0, "the link")  # as the bridge's owner
    monkeypatch.setenv("MIDGE_PASSWORD", "wrong")
    assert midge("status", "--user", "root", *at).exit_code == Exit.DENIED
    monkeypatch.setenv("MIDGE_PASSWORD", "secret")
    assert midge("status", "--user", "root", *at).stdout.startswith("esp ")
    assert midge("queue", "list", "--user", "root", *at).exit_code == 0


def test_bash_completes_commands_and_options():
    script = """eval "$(midge completion bash)"
        COMP_WORDS=(midge sta); COMP_CWORD=1; _midge_completion midge
        COMP_WORDS=(midge status --wat); COMP_CWORD=2; _midge_completion midge
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    output = subprocess.check_output(["bash", "-c", script], env={"PATH": path}, text=True)
    assert output.split() == ["status", "--watch"]
