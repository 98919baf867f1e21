"""A site whose root has one upstream broker, and the ways in which the tests look at it."""

from click.testing import CliRunner

from midge_host.cli import main
from tools.kit.processes import wait_until

_PATIENCE_SECONDS = 90
_BATCH = 16  # So many messages share a commit.


class Site:
    """The root is a "bridge" or a "board". A "mesh" is a bridge with a board on its cable.

    Devices connect to the board if there is one.
    """

    def __init__(self, kind, table, start, connect, folder):
        self._connect = connect
        settings = {"name": "root", "messaging": True, "upstreams": [table]}
        if kind == "mesh":
            self.board = start("sim", "--serial", folder / "usb", settings={"name": "shed"})
            self.root = start("bridge", "--device", folder / "usb", settings=settings)
            self.root.wait_for("shed is connected")
        else:
            self.board = self.root = start("sim" if kind == "board" else kind, settings=settings)

    def device(self, *filters, **options):
        return listening(self._connect(self.board.port, **options), *filters)

    def midge(self, *words):
        return CliRunner().invoke(main, [*words, "--port", str(self.root.port)]).output

    def dead(self):
        """Return the topics of the dead messages."""
        lines = self.midge("queue", "browse", "dead").splitlines()
        return [line.split()[1] for line in lines if line[:1].isdigit()]


def listening(client, *filters):
    for topic_filter in filters:
        assert client.subscribe(topic_filter) == 1
    return client


def numbered(count, size=0):
    return [(b"%d" % number).ljust(size) for number in range(count)]


def send(client, topic, payloads, qos=1, retain=False):
    for at in range(0, len(payloads), _BATCH):
        sent = [
            client.paho.publish(topic, each, qos, retain) for each in payloads[at : at + _BATCH]
        ]
        assert not any(client.answer(each.mid).is_failure for each in sent)


def on(client, topic):
    return [bytes(message.payload) for message in list(client.messages) if message.topic == topic]


def expect(client, topic, payloads, seconds=_PATIENCE_SECONDS):
    """Wait until all have come, and check the order. Delivery is at least once."""
    wait_until(
        lambda: set(on(client, topic)) >= set(payloads),
        lambda: f"{len(payloads)} on {topic}; {len(set(on(client, topic)))} came",
        seconds,
    )
    assert list(dict.fromkeys(on(client, topic))) == payloads


def wait_for_filter(stand_in, text):
    wait_until(
        lambda: text.encode() in stand_in.filters,
        lambda: f"{text} among {stand_in.filters}; {stand_in.breaches}",
        _PATIENCE_SECONDS,
    )


def round_trip(stand_in, device, user):
    """Return once all that was on its way, up or down, has arrived.

    The device must be subscribed to fence/down, and the upstream's user to fence/up.
    """
    for sender, receiver, topic in ((device, user, "fence/up"), (user, device, "fence/down")):
        mark = b"%d" % len(receiver.messages)
        wait_for_filter(stand_in, "fence/down")
        sender.publish(topic, mark)
        wait_until(lambda: mark in on(receiver, topic), topic, _PATIENCE_SECONDS)  # noqa: B023
