"""A full board with the settings that `midge init` writes can still be examined."""

import itertools
import json

import pytest


@pytest.fixture
def board(midge, start, tmp_path):
    """Returns its port, its cable and its users' passwords."""
    settings, cable = tmp_path / "midge.toml", tmp_path / "cable"
    midge("init", settings, "--board", "pico-w", "--name", "shed")
    port = start("sim", "--serial", cable, settings=settings).port
    lines = (tmp_path / "midge.passwords").read_text().splitlines()
    return port, cable, dict(line.split() for line in lines)


def test_every_slot_and_subscription_is_taken(board, midge, connect, monkeypatch):
    port, cable, passwords = board

    def device(name, **options):
        return connect(port, name, login=("device", passwords["device"]), **options)

    for name in ("tcp", "cable"):
        with device(name, persistent=True) as absent:
            absent.subscribe("level")
    greedy = device("greedy")
    greedy.subscribe("first")
    for number in range(40):
        greedy.publish(f"tank/{number}", number, retain=True)
    greedy.publish("level", 1)
    monkeypatch.setenv("MIDGE_PASSWORD", passwords["device"])
    assert midge("get", "tank/7", "--port", port, "--user", "device").stdout == "tank/7 7\n"
    assert midge("get", "none/#", "--port", port, "--user", "device").exit_code == 5
    for number in itertools.count():
        if (guest := device(f"guest-{number}")).connack.is_failure:
            break
        guest.subscribe("first")
    refused = next(n for n in itertools.count() if greedy.subscribe(f"more/{n}") >= 0x80)
    turned_away = midge("status", "--port", port, "--user", "device").stderr
    assert "an admin's --user" in turned_away and "`midge status`" not in turned_away

    monkeypatch.setenv("MIDGE_PASSWORD", passwords["admin"])
    ways = {"tcp": ("--port", port, "--user", "admin"), "cable": ("--device", cable)}
    for name, way in ways.items():
        values = midge("get", "tank/+", *way)
        assert len(values.stdout.splitlines()) == 40, values.stderr
        asked = midge("status", "--json", *way)
        assert not asked.stderr
        status = json.loads(asked.stdout)
        said = "\n".join(finding["text"] for finding in status["findings"])
        assert f"from 'greedy', on 'more/{refused}'" in said
        assert "clients turned away" in said
        assert (
            f" of {status['nodes'][0]['limits']['clients']} online" in midge("status", *way).stdout
        )
        assert name in midge("queue", "sessions", *way).stdout
        assert "and 1 messages" in midge("queue", "remove-session", name, *way).stdout
