"""A board speaks only for itself, and for the names that are behind it."""

import cbor2
import pytest

from midge_host.cli.client.options import Target
from midge_host.cli.client.reports import ask
from tools.kit.processes import wait_until

# The board's application says whatever it is asked to, as one with a fault might.
_APP = """
from midge.forward import stamp
from midge.message import Message

def setup(broker):
    def say(request):
        _, _, route, topic = request.topic.encode().split(b"/", 3)
        message = Message(b"$SYS/" + topic, request.payload, 1, b"presence" in topic)
        message.stamp = stamp.make(1, 1, 0, 0, route) if route else b""
        broker.node.application.route(message)

    broker.subscribe("$say/%s/#" % broker.node.name, say)
"""


class Site:
    """A bridge with the boards barn and shed."""

    def __init__(self, start, connect, folder):
        (folder / "app.py").write_text(_APP)
        self.boards, self._clients, self._connect = {}, {}, connect
        for name in ("barn", "shed"):
            flags = "--serial", folder / name, "--app", folder / "app.py"
            self.boards[name] = start(
                "sim", *flags, settings=f'name = "{name}"', store=f"{name}-store"
            )
            self._clients[name] = connect(self.boards[name].port)
        self.bridge = start("bridge", "--device", folder / "barn", "--device", folder / "shed")
        wait_until(lambda: len(self.reports()) == 3)
        self._report = self.reports()["shed"]

    def reports(self):
        with Target(port=self.bridge.port).connect() as connection:
            return {report["name"]: report for report in ask(connection)}

    def presence(self):
        with self._connect(self.bridge.port) as late:
            late.subscribe("$SYS/mesh/presence/+")
            late.subscribe("fence")
            late.publish("fence")
            wait_until(lambda: b"" in late.payloads)
            return {m.topic.split("/")[-1]: m.payload.decode() for m in late.messages if m.retain}

    def claim(self, board, *names):
        """Have a board say that these are its children, online and with 99 clients each."""
        client = self._clients[board]
        for name in names:
            report = cbor2.dumps({**self._report, "name": name, "clients": 99})
            client.publish(f"$say/{board}//mesh/presence/{name}", f"online {board}")
            client.publish(f"$say/{board}/{name}/node/{name}", report)
        with self._connect(self.bridge.port) as witness:
            witness.subscribe("claimed")
            client.publish("claimed")
            witness.wait_for(1)


@pytest.fixture
def site(start, connect, tmp_path):
    return Site(start, connect, tmp_path)


def test_a_name_stays_where_it_was_until_it_is_forgotten(site, midge):
    site.claim("barn", "coop")
    site.boards["barn"].kill()
    site.bridge.stop()
    site.bridge.start()
    site.bridge.wait_for("board shed is connected")
    wait_until(lambda: "shed" in site.reports())
    site.claim("shed", "barn", "coop", "bridge", "pen")
    assert site.presence() == {
        "barn": "offline bridge",
        "coop": "online barn",
        "shed": "online bridge",
        "pen": "online shed",
    }
    assert list(site.reports()) == ["bridge", "pen", "shed"]
    assert "midge forget" in midge("doctor", "--port", site.bridge.port).stdout

    assert midge("forget", "barn", "--yes", "--port", site.bridge.port).exit_code == 0
    assert site.presence()["barn"] == site.presence()["coop"] == "online shed"  # They have moved.
    site.claim("shed", "barn", "coop")
    assert list(site.reports()) == ["bridge", "barn", "coop", "pen", "shed"]
    assert midge("forget", "pen", "--yes", "--port", site.bridge.port).exit_code == 0
    assert "pen" not in site.presence() | site.reports()


@pytest.mark.long
def test_invented_names_crowd_out_nobody(site):
    site.claim("shed", *(f"ghost-{number}" for number in range(260)))
    site.claim("barn", "coop")
    for names in (site.presence(), site.reports()):
        assert sum(name.startswith("ghost") for name in names) == 250
        assert {"barn", "coop", "shed"} <= set(names)
    assert site.reports()["bridge"]["counters"]["dropped/too_many_nodes"] == 20
