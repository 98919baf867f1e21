from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midge.link.link import Link
from midge.link.serial import SerialLink
from tests.link import storms
from tools.kit.processes import run_micropython
from tools.sim.wire import Dice, Pair, Talker, Weather

carriers = pytest.mark.parametrize("udp", [False, True], ids=["serial", "udp"])


def connected(udp, **weather):
    pair = Pair(Weather(**weather), udp)
    assert pair.come_up()
    return pair


def joined(**options):
    """Two serial links that are up, and what each has written since."""
    down, up = [], []
    parent, child = SerialLink(down.append), SerialLink(up.append, **options)
    parent.tick(0)
    while down or up:
        for link, inbox in (child, down), (parent, up):
            while inbox:
                link.feed(inbox.pop(0), 0)
    assert parent.up and child.up
    return parent, child, down, up


@carriers
def test_channels_deliver_everything_in_order_through_a_storm(udp):
    for seed in range(25):
        storms.check_storm(seed, udp)


def test_the_same_holds_on_micropython():
    assert "all passed" in run_micropython(Path(storms.__file__))


def test_a_frame_that_finds_no_memory_is_sent_again():
    inboxes, failures = ([], []), []

    def send(frame):
        if failures:
            raise failures.pop()
        inboxes[0].append(frame)

    sender, receiver = Link(send, 16, 2), Link(inboxes[1].append, 16, 2)
    listener, channel = Talker(), None
    receiver.on_channel = lambda _: listener
    for now in range(0, 20000, 10):
        for link, inbox in (receiver, inboxes[0]), (sender, inboxes[1]):
            while inbox:
                link.receive(inbox.pop(0), now)
            link.tick(now)
        if sender.up and not channel:
            channel = sender.open(Talker())
            channel.write(b"reading", 7)
            failures += [MemoryError()] * 3
    assert (bytes(listener.heard), failures, sender.resets) == (b"reading", [], 0)


def test_a_link_that_can_greet_but_send_nothing_starts_again():
    inboxes = [], []

    def send(frame):
        if len(frame) > 100:
            raise MemoryError
        inboxes[1].append(frame)

    links = Link(send, 200, 4), Link(inboxes[0].append, 200, 4)
    for now in range(0, 60_000, 50):
        for link, inbox in zip(links, inboxes, strict=True):
            while inbox:
                link.receive(inbox.pop(0), now)
            link.tick(now)
        if now == 1000:
            links[0].open(Talker()).write(bytes(200), 200)
    assert links[0].resets == 1 and links[0].up and not links[0].queue


def test_sequence_numbers_wrap():
    inboxes = [], []
    sender, receiver = (Link(inbox.append, 1, 8) for inbox in inboxes)
    talker, listener = Talker(bytes(range(251)) * 270), Talker()
    script = bytes(talker.script)
    receiver.on_channel = lambda channel: listener
    dice = Dice(1)
    for now in range(10**6):
        if sender.up and not talker.channel:
            talker.channel = sender.open(talker)
            talker.writable()
        for link, inbox in zip((receiver, sender), inboxes, strict=True):
            while inbox:
                frame = inbox.pop(0)
                if not dice.chance(0.01):
                    link.receive(frame, now)
            link.tick(now)
        if len(listener.heard) >= len(script):
            break
    assert listener.heard == script


@carriers
@pytest.mark.parametrize("side", ["parent", "child"])
def test_a_restart_closes_the_other_ends_channels_within_two_seconds(udp, side):
    pair = connected(udp, delay_ms=10)
    (talkers,) = pair.talk([(b"hello", b"there")])
    pair.timeline.run(100)
    getattr(pair, side).plug(b"child")
    getattr(pair, side).wake()
    survivor = talkers[side == "parent"]
    assert pair.timeline.run(
        2000, lambda: survivor.closed and pair.parent.link.up and pair.child.link.up
    )


@carriers
@pytest.mark.parametrize("outage_ms", [700, 3000, 5900, 6100, 60000])
def test_a_link_is_back_within_two_seconds_of_its_carrier(udp, outage_ms):
    pair = connected(udp, delay_ms=10)
    pair.weather.cut = True
    ((caller, callee),) = pair.talk([(b"sent into the void", b"")])
    pair.timeline.run(outage_ms)
    pair.weather.cut = False
    assert pair.timeline.run(
        2000,
        lambda: callee.heard or (caller.closed and pair.parent.link.up and pair.child.link.up),
    )
    assert caller.closed or outage_ms < 6000


def test_a_closed_channel_delivers_its_last_bytes_and_frees_its_number():
    pair = connected(False)
    for round_number in range(200):
        ((caller, callee),) = pair.talk([(b"%d" % round_number, b"")])
        caller.channel.close()
        pair.timeline.run(20)
        assert (callee.heard, callee.closed) == (b"%d" % round_number, True)


def test_a_channel_that_nobody_accepts_is_closed():
    pair = connected(False)
    ((caller, _),) = pair.talk([(b"anyone?", b"")])
    pair.child.link.on_channel = None
    assert pair.timeline.run(100, lambda: caller.closed)


def test_a_flooding_channel_does_not_starve_another():
    pair = connected(False, baud=115200)
    (_, flooded), (_, quiet) = pair.talk([(bytes(200000), b""), (bytes(2000), b"")])
    assert pair.timeline.run(60000, lambda: len(quiet.heard) == 2000)
    assert len(flooded.heard) < 10000


@pytest.mark.parametrize("baud", [9600, 115200])
def test_a_clean_line_resends_next_to_nothing_even_if_slower_than_declared(baud):
    pair = connected(False, baud=baud)
    ((_, callee),) = pair.talk([(bytes(100000), b"")])
    assert pair.timeline.run(200000, lambda: len(callee.heard) == 100000)
    assert pair.parent.link.frames_resent <= 10


def test_a_looped_back_line_never_comes_up():
    echo = []
    link = SerialLink(echo.append)
    for now in range(0, 5000, 100):
        link.tick(now)
        while echo:
            link.feed(echo.pop(), now)
    assert not link.up


@given(st.binary(min_size=1, max_size=1000) | st.just(bytes(range(256))), st.integers(1, 300))
def test_any_payload_is_safe_on_a_console_and_text_passes_between_frames(payload, step):
    text = bytearray()
    parent, child, down, _ = joined(on_text=text.extend)
    listener = Talker()
    child.on_channel = lambda channel: listener
    parent.open(Talker()).write(payload, len(payload))
    parent.tick(0)
    assert not set(b"".join(down)) & set(b"\r\n\x1b\1\2\3\4\5\6")
    assert all(frame.endswith(b"\x15") for frame in down)

    line = b"".join(b"soil: 41%\r\n>>> " + frame for frame in down) + b"bye\r\n"
    for at in range(0, len(line), step):
        child.feed(line[at : at + step], 0)
    assert listener.heard == payload
    assert text == b"soil: 41%\r\n>>> " * len(down) + b"bye\r\n"


def test_endless_noise_is_passed_on_and_not_kept():
    text = bytearray()
    link = SerialLink(lambda data: None, on_text=text.extend)
    for _ in range(1000):
        link.feed(b"\x1e" + b"x" * 99, 0)
    assert len(text) > 98000


def test_a_window_of_the_worst_bytes_fits_the_esp32_ring():
    parent, _, down, _ = joined(ring=260)
    parent.open(Talker()).write(b"\x03" * 5000, 5000)
    parent.tick(0)
    assert 190 < len(b"".join(down)) < 256
