"""The scenarios of test_hardware.py. Each runs in a unix port of its own, on a fake board."""

import json
import sys

from fake_board.hardware import Board, Reset
from fake_board.line import Line, Rp2Uart

from tools.kit import packets

scenario, platform, limits, store = sys.argv[1:]
board = Board(platform)
log = []
ACCEPTED = b"\x20\2\0\0"


def start(medium=None, **settings):
    from midge import Broker

    defaults = {
        "name": "green_house",
        "store": {"path": store, "size": 65536},
        "limits": json.loads(limits),
        "wifi": {"ssid": "shed", "password": "correct horse"},
        "listeners": [{"host": "0.0.0.0", "anonymous": True}] * (platform == "esp32"),
    }
    broker = Broker(dict(defaults, **settings), medium)
    broker.node.log = log.append
    return broker


def run(broker, seconds):
    end = board.now + int(seconds * 1000)
    while board.now < end:
        broker.poll(end - board.now)
        board.sleep_ms(1)


def client(broker, name, topic_filter=None, keepalive=0):
    peer = board.stack.connect()
    peer.send(
        packets.connect(name.encode(), 4, True, keepalive)
        + (packets.subscribe(4, [topic_filter.encode()], 0) if topic_filter else b"")
    )
    run(broker, 0.1)
    return peer


def a_vanished_subscriber_does_not_stall_the_others():
    broker = start()
    gone, present = client(broker, "gone", "#"), client(broker, "present", "#")
    gone.stalled = True
    for number in range(400):
        broker.publish("reading", f"<{number:03}>" + "x" * 20, qos=0)
        run(broker, 0.05)
    assert all(b"<%03d>" % number in present.received for number in range(400))


def a_pause_of_every_subscriber_leaves_the_network_room_to_resume():
    broker = start(limits={"clients": 8})
    peers = [client(broker, f"c{number}", "#") for number in range(8)]
    for is_paused, payload in (True, "x" * 200), (False, "resumed"):
        for peer in peers:
            peer.stalled = is_paused
        for _ in range(40):
            broker.publish("reading", payload, qos=0)
            run(broker, 0.06)
    assert all(b"resumed" in peer.received for peer in peers)


def a_flood_does_not_keep_others_waiting():
    broker = start()
    stuck, polite = client(broker, "stuck", "flood"), client(broker, "polite", "chat")
    flooder = client(broker, "flooder")
    stuck.stalled = True
    for _ in range(300):
        flooder.send(packets.publish(4, b"flood", b"x" * 300))
    polite.send(packets.publish(4, b"chat", b"hello"))
    run(broker, 1)
    assert b"hello" in polite.received
    assert not flooder.outgoing, len(flooder.outgoing)


def a_full_house_refuses_strangers_and_admits_a_takeover():
    broker = start()
    members = [client(broker, f"c{number}") for number in range(broker.node.limits.clients)]
    assert all(member.received == ACCEPTED for member in members)
    for number in range(12):
        stranger = client(broker, f"stranger{number}")
        assert stranger.closed and stranger.received != ACCEPTED
    assert client(broker, "c0").received == ACCEPTED
    assert [member.closed for member in members] == [True] + [False] * (len(members) - 1)


def running_out_of_sockets_is_survived():
    broker = start()
    hoard = [board.stack.socket() for _ in range(9)]
    assert client(broker, "unlucky").closed
    assert broker.node.monitor.counters["refused/accept_failed"] == 1
    hoard.pop().close()
    assert client(broker, "lucky").received == ACCEPTED


def health_reports_the_system_heap():
    broker, reports = start(), []
    broker.subscribe("$SYS/#", lambda message: reports.append(bytes(message.payload)))
    run(broker, 70)
    assert any(b"system_free" in each and b"system_lowest" in each for each in reports), reports


def wifi_returns_with_its_listeners():
    broker = start()
    seen = []
    broker.subscribe("switch", lambda message: seen.append(message.payload))
    run(broker, 3)
    assert board.radios[0].mdns_name == "green-house" and board.radios[0].options == {"pm": 0}
    network = board.network
    board.lose_network()
    board.stack.sockets[0].close()  # as the stack may, with its interface gone
    run(broker, 100)
    broker.publish("switch", "on")
    run(broker, 1)
    assert seen == [b"on"] and not client(broker, "early").accepted

    board.network = network
    run(broker, 25)
    assert client(broker, "late").received == ACCEPTED
    assert [line.split()[1] for line in log] == ["joined", "lost", "cannot", "joined"], log


def a_radio_that_is_still_connecting_has_its_power_saving_turned_off_later():
    radio, network = board.radios[0], board.network
    board.lose_network()
    radio.active(True)
    radio.connect(*network)  # before a soft reset
    broker = start()
    run(broker, 5)
    board.network = network
    run(broker, 25)
    assert radio.isconnected() and radio.options == {"pm": 0}


def the_time_server_is_not_looked_up_while_wifi_is_down():
    look_ups = []

    def find_name_server(key):
        look_ups.append(key)
        return "0.0.0.0"

    sys.modules["network"].ipconfig = find_name_server
    broker = start(ntp="time.example", listeners=[])
    run(broker, 5)
    network = board.network
    board.lose_network()
    run(broker, 2)
    look_ups.clear()
    run(broker, 60)
    assert not look_ups
    board.network = network
    run(broker, 25)
    assert look_ups


def a_wrong_password_is_named_once_and_not_shown():
    broker = start(wifi={"ssid": "shed", "password": "wrong horse"})
    run(broker, 100)
    assert log == ["midge: cannot join 'shed': wrong password"], log


def an_access_point_runs_beside_the_station():
    point = {"ssid": "midge", "password": "battery staple"}
    run(start(wifi={"ssid": "shed", "password": "correct horse", "access_point": point}), 3)
    assert board.radios[0].isconnected() and board.radios[1].mdns_name == "green-house"
    assert board.radios[1].offered == {"ssid": "midge", "key": "battery staple", "security": 4}


def timers_and_keepalive_cross_the_wrap_of_ticks():
    broker = start()
    calls = []
    broker.every(7, lambda: calls.append(board.now))
    silent = client(broker, "silent", keepalive=20)
    run(broker, 28)
    assert not silent.closed
    run(broker, 8)
    assert silent.closed and broker.node.clock.uptime == 36
    assert len(calls) == 5 and all(abs(b - a - 7000) < 20 for a, b in zip(calls, calls[1:]))  # noqa


def the_date_is_unknown_until_a_clock_supplies_it():
    from midge.board.calendar import use_clock
    from midge.clock import EPOCH

    broker = start()
    use_clock(broker, lambda: (2000 if platform == "esp32" else 2021, 1, 1, 0, 0, 0, 4, 1))
    assert broker.node.clock.date() == 0
    use_clock(broker, lambda: (2028, 2, 29, 12, 30, 15, 1, 60))
    assert broker.node.clock.date() + EPOCH == 1835440215


def the_watchdog_is_armed_only_while_running():
    broker = start(watchdog=30)
    broker.poll()
    board.sleep_ms(120_000)

    def press_ctrl_c():
        assert 0 < board.watchdog_ms <= 30_000
        raise KeyboardInterrupt

    broker.every(90, press_ctrl_c)
    try:
        broker.run()
    except KeyboardInterrupt:
        board.sleep_ms(3_600_000)
    else:
        raise AssertionError("run() ended by itself")


def a_hang_fires_the_watchdog():
    from midge.board import crash

    crash.record = log.append
    broker = start(watchdog=30)
    began = board.now
    broker.every(1, lambda: board.sleep_ms(100_000))
    try:
        broker.run()
    except Reset:
        assert 30_000 <= board.now - began <= 33_000
    else:
        raise AssertionError("run() ended by itself")


def an_interrupt_handler_publishes_without_allocating():
    import micropython

    from midge.board.interrupts import InterruptPublisher

    broker = start()
    seen = []
    broker.subscribe("pulse", lambda message: seen.append(int(message.payload)))
    pulses = InterruptPublisher(broker, "pulse", capacity=8)
    for burst in range(3):
        micropython.heap_lock()
        for number in range(10):
            pulses.put(burst * 100 + number)
        micropython.heap_unlock()
        run(broker, 0.1)
    assert seen == [burst * 100 + number for burst in range(3) for number in range(8)], seen
    assert broker.node.monitor.counters["dropped/interrupt"] == 6


def store_messages_from(line, carrier):
    """Have the host retain 200 messages, while each erase keeps the board from reading."""
    from tools.flash.nor import NorFlash, nor_medium

    medium = nor_medium(NorFlash(32))
    erase = medium.erase
    medium.erase = lambda index: (line.erase(), erase(index))
    broker = start(medium, uplink={"via": [carrier], "export": []})
    numbers = range(1, 201)
    line.unsent = packets.connect(b"host", 4)
    line.unsent += b"".join(
        packets.publish(4, b"t/%d" % (n % 50), bytes([n]) * 100, 1, True, n) for n in numbers
    )
    run(broker, 20)
    assert line.received == ACCEPTED + b"".join(
        packets.acknowledge(packets.PUBACK, n) for n in numbers
    )


def the_console_ring_never_overflows():
    board.sys.stdin = board.sys.stdout = line = Line(board, 260)
    store_messages_from(line, {"type": "console", "ring": 260})
    assert line.lost == 0, line.lost


def uart_bytes_lost_during_an_erase_are_sent_again():
    line = Rp2Uart(board, 2048)
    board.machine.UART, board.machine.Pin = lambda *_, **__: line, int
    store_messages_from(line, {"type": "uart", "id": 1, "tx": 4, "rx": 5})
    assert line.lost > 0


globals()[scenario]()
