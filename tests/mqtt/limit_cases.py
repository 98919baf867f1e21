"""What breaks small brokers, and what happens at each limit."""

import gc

from midge.core.agenda import CROWDED
from tools.flash.nor import Noise
from tools.kit import packets
from tools.kit.packets import connect, publish, subscribe
from tools.kit.rig import Rig, fill_the_heap

FULL = 0x97


def _converse(pieces, version):
    peer = Rig(16, limits={"buffer_bytes": 256}).open(version)
    for piece in pieces:
        peer.send(piece)
    assert peer.is_open
    return peer.answers, [(m.topic, m.payload, m.retain) for m in peer.take()]


def case_packets_may_be_split_at_any_byte_or_come_all_at_once():
    for version in (4, 5):
        stream = connect(b"c", version) + subscribe(version, [b"%02d" % n for n in range(60)], 0)
        for size in (0, 130, 300):
            stream += publish(version, b"59", bytes(size), 1)
        stream += packets.unsubscribe(version, b"00") + packets.PING
        expected = _converse([stream], version)
        assert [first for first, _ in expected[0]] == [0x20, 0x90, 0x40, 0x40, 0x40, 0xB0, 0xD0]
        assert [len(payload) for _, payload, _ in expected[1]] == [0, 130, 300]
        assert _converse([bytes([byte]) for byte in stream], version) == expected
        for cut in range(version, len(stream), 13):
            assert _converse([stream[:cut], stream[cut:]], version) == expected, cut


def case_a_client_id_may_be_empty_or_long():
    rig = Rig()
    peers = [rig.connect(), rig.connect(), rig.connect(version=4), rig.connect(b"x" * 200, 3)]
    assert [peer.code for peer in peers] == [0] * 4 and all(peer.is_open for peer in peers)
    assert b"\x12" in peers[0].properties and peers[0].properties != peers[1].properties
    rig.connect("é".encode() * 128, durable=True)
    rig.power_cycle()
    assert rig.connect("é".encode() * 128, durable=True).present


def case_packet_ids_wrap():
    for durable in (False, True):
        rig = Rig()
        rig.node.store.log.seq = 32767 - 20
        reader, writer = rig.connect(b"r", durable=durable), rig.connect()
        reader.subscribe(b"a", 2)
        rig.broker.server.sessions[b"r"].last_id = 0xFFFF - 20
        for number in range(60):
            packet_id = (0xFFFF - 20 + number) % 0xFFFF + 1
            writer.send(publish(5, b"a", b"%d" % number, 1 + number // 10 % 2, False, packet_id))
        messages = reader.take()
        ids = [message.packet_id for message in messages]
        assert [int(message.payload) for message in messages] == list(range(60))
        assert len(set(ids)) == 60 and 0 not in ids and ids != sorted(ids)


def case_one_subscribe_may_hold_500_filters():
    filters = [b"homeassistant/sensor/%d/+" % number for number in range(500)]
    for most, durable in ((512, False), (512, True), (256, False)):
        peer = Rig(128, limits={"subscriptions": most}).connect(b"c", durable=durable)
        granted = min(most, 500)
        reasons = b"\1" * granted + b"\x97" * (500 - granted)
        assert peer.send(subscribe(5, filters)) == [(0x90, b"\0\1\0" + reasons)]
        peer.publish(filters[granted - 1][:-1] + b"x")
        assert len(peer.take()) == 1


def case_1000_retained_topics_arrive_and_never_after_a_newer_value():
    for qos in (0, 1):
        rig = Rig(128)
        writer, reader = rig.connect(), rig.connect()
        writer.send(b"".join([publish(5, b"t/%d" % n, b"old", 1, True) for n in range(1000)]))
        reader.room = 2000
        reader.subscribe(b"t/#", qos)
        assert 0 < len(reader.messages) < 1000
        for number in range(0, 1000, 10):
            writer.publish(b"t/%d" % number, b"new", qos, True)
        reader.room = 1 << 29
        last = {message.topic: message.payload for message in reader.take()}
        assert last == {b"t/%d" % n: b"old" if n % 10 else b"new" for n in range(1000)}


def case_many_wildcard_filters_at_once_bring_their_own_retained_values_and_no_others():
    rig = Rig()
    writer, reader, other = rig.connect(), rig.connect(), rig.connect()
    for topic in [b"t/%d/x" % n for n in range(50)] + [b"t/39", b"old/x"]:
        writer.publish(topic, b"v", 1, True)
    other.subscribe(b"t/+/x")
    reader.subscribe(b"old/+")
    assert len(reader.take()) == 1
    filters = [b"t/%d/%s" % (n, (b"+", b"#")[n % 2]) for n in range(40)]
    reader.send(packets.subscribe(5, filters, 1))
    found = sorted((message.topic, message.qos) for message in reader.take())
    assert found == sorted([(b"t/%d/x" % n, 1) for n in range(40)] + [(b"t/39", 1)])


def case_a_retained_value_arrives_although_it_is_written_to_flash_meanwhile():
    rig = Rig()
    writer, one, other = rig.connect(), rig.connect(), rig.connect()
    writer.publish(b"a", b"in RAM", 0, True)
    one.connection.feed(packets.subscribe(5, [b"a"]))
    other.subscribe(b"#")
    assert one.payloads() == other.payloads() == [b"in RAM"]


def case_a_large_message_from_the_application_reaches_a_slow_subscriber():
    rig = Rig()
    reader = rig.connect()
    reader.subscribe(b"a")
    for qos in (0, 1):
        reader.room = 1000
        rig.broker.publish("a", bytes(20000), qos)
        rig.run_until_idle()
        reader.room = 1 << 20
        assert reader.payloads() == [bytes(20000)]


def case_direct_messages_are_kept_again_once_the_subscriber_has_caught_up():
    rig = Rig(limits={"buffer_bytes": 2048})
    writer, reader = rig.connect(), rig.connect()
    reader.subscribe(b"a", 0)
    reader.room = 0
    for payload in [bytes(3000)] + [b"x"] * 300:
        writer.publish(b"a", payload, 0)
    assert rig.counters["dropped/slow_subscriber"]
    reader.room = 1 << 20
    reader.take()
    writer.publish(b"a", bytes(3000), 0)
    assert reader.payloads() == [bytes(3000)]


def case_a_burst_of_direct_messages_reaches_a_callback_whole_and_writes_no_flash():
    for per_write in (600, CROWDED):
        rig, heard = Rig(), []
        rig.broker.subscribe("a", heard.append)
        writer, seq = rig.connect(), rig.node.store.last_seq()
        burst = [publish(5, b"a", b"%d" % number) for number in range(600)]
        for start in range(0, 600, per_write):
            writer.connection.feed(b"".join(burst[start : start + per_write]))
        rig.run_until_idle()
        assert [int(message.payload) for message in heard] == list(range(600))
        assert rig.node.store.last_seq() == seq


def case_a_subscriber_is_not_sent_more_than_its_maximum_packet_size():
    rig = Rig()
    for durable in (False, True):
        reader = rig.connect(b"r", properties=b"\x27\0\0\1\0", durable=durable)
        reader.subscribe(b"a")
        for size in (65536, 248, 247):
            assert rig.connect(b"w").publish(b"a", bytes(size)) == 0
        assert reader.payloads() == [bytes(247)]  # in a packet of exactly 256 bytes
    assert rig.counters["dropped/too_large_for_subscriber"] == 4


def case_a_slow_subscriber_gets_all_of_a_burst():
    for durable in (False, True):
        rig = Rig()
        reader, writer = rig.connect(b"r", 4, durable=durable), rig.connect(version=4)
        reader.subscribe(b"a")
        reader.room = 0
        burst = [publish(4, b"a", b"%d" % n, 1, False, n + 1) for n in range(1000)]
        assert len(writer.send(b"".join(burst))) == 1000
        for _ in range(300):
            reader.room = 97
            reader.send()
        assert [int(payload) for payload in reader.payloads()] == list(range(1000))


def case_a_subscriber_that_stops_reading_delays_nobody():
    rig = Rig()
    stalled, reader, writer = rig.connect(), rig.connect(), rig.connect()
    for peer in (stalled, reader):
        peer.subscribe(b"a", 0)
    stalled.room, programs = 3, rig.flash.programs
    for number in range(200):
        writer.publish(b"a", b"%050d" % number, 0)
        assert len(reader.take()) == 1
    stalled.room = 1 << 29
    kept = [int(payload) for payload in stalled.payloads()]
    assert kept == list(range(200 - rig.counters["dropped/slow_subscriber"])) and len(kept) < 170
    assert rig.flash.programs == programs


def case_a_client_that_never_reads_its_answers_is_closed():
    rig = Rig()
    peer = rig.connect()
    peer.room = 0
    peer.send(packets.PING * 8000)
    assert not peer.is_open and rig.counters == {"refused/not_reading": 1}


def case_so_is_one_that_keeps_subscribing_and_never_takes_the_retained_values():
    rig = Rig(limits={"subscriptions": 20})
    peer = rig.connect(properties=b"\x21\0\1")
    peer.publish(b"a", b"x", 1, True)
    peer.acknowledges = False
    peer.subscribe(b"a")
    for number in range(50):
        wanted = b"%d/#" % number
        peer.send(packets.subscribe(5, [wanted]) + packets.unsubscribe(5, wanted))
    assert peer.reason == 0x97 and rig.counters["refused/not_reading"] == 1


def case_a_restarted_device_gets_the_last_slot_back():
    rig = Rig(limits={"clients": 2})
    other = rig.connect(b"other")
    for durable in (False, True):
        for _ in range(20):
            assert rig.connect(b"device", 4, durable=durable).code == 0
    assert other.is_open and len(rig.broker.server.clients) == 2


def case_so_does_one_that_has_a_new_id_and_no_keepalive():
    rig = Rig(limits={"clients": 2})
    other, stale = rig.connect(b"other"), rig.connect(b"boot-1")
    stale.is_reset = True
    rig.wait(5)
    assert rig.connect(b"boot-2").code == FULL
    rig.wait(1)
    assert rig.connect(b"boot-2").code == 0 and other.is_open


def case_connections_without_connect_time_out_or_make_way():
    rig = Rig(limits={"clients": 2})
    silent = []
    for _ in range(3):
        silent.append(rig.open())
        rig.wait(1)
    assert rig.connect().code == 0
    assert [peer.is_open for peer in silent] == [False, True, True]
    for byte in connect(b"x" * 100)[:10]:  # a trickle does not extend the time
        silent[2].send(bytes([byte]))
        rig.wait(1)
    rig.wait(1)
    assert not any(peer.is_open for peer in silent)
    assert rig.counters == {"refused/clients": 1, "refused/connect_timeout": 2}


def case_each_limit_has_a_refusal_and_a_counter():
    limits = {"clients": 2, "sessions": 1, "subscriptions": 1, "retained": 1, "packet_bytes": 400}
    rig = Rig(limits=dict(limits, topic_bytes=10, topic_levels=3, buffer_bytes=256))
    peer = rig.connect(b"c", durable=True)
    rig.connect(b"d", durable=True).hang_up()
    assert [peer.subscribe(f) for f in (b"x" * 11, b"a/b/c/d", b"a/b/c", b"b")] == [
        0x8F,
        0x8F,
        1,
        FULL,
    ]
    assert [peer.publish(topic, b"x", 1, True) for topic in (b"a", b"b", b"a")] == [0, FULL, 0]
    for data, reason in (
        (publish(5, b"x" * 11), 0x90),
        (publish(5, b"a/b/c/d"), 0x90),
        (publish(5, b"a", bytes(400)), 0x95),
        (publish(5, b"a", properties=b"\x09" + packets.text(bytes(300))), 0x95),
    ):
        offender = rig.connect()
        offender.send(data)
        assert offender.reason == reason
    assert [rig.connect(version=version).code for version in (5, 5, 4)] == [0, FULL, 3]
    counts = {name[8:]: count for name, count in rig.counters.items() if name != "backlog/gap"}
    assert counts == {
        "sessions": 1,
        "filter_size": 2,
        "subscriptions": 1,
        "retained_limit": 1,
        "topic": 2,
        "packet_size": 1,
        "header_size": 1,
        "clients": 2,
    }


def heap_growth(connections):
    """Return the bytes of MicroPython's heap that so many visits leave behind."""
    rig = Rig(16)
    visit = subscribe(5, [b"a/+", b"$share/g/b"]) + publish(5, b"a/b", b"x", 2)
    used = []
    for count in (200, connections):
        for number in range(count):
            name = b"client-%d" % number if number % 3 else b""
            peer = rig.open()
            peer.connection.feed(connect(name, will=(b"gone", b"", 2, b"")) + visit)
            peer.connection.feed((packets.GOODBYE, b"\0\0", b"\x30\x7f\0")[number % 5 % 3])
            peer.hang_up()
            rig.now += 10
        gc.collect()
        used.append(gc.mem_alloc())
    return used[1] - used[0]


def crowd_the_heap(folder, seed, spare_bytes):
    """Have clients ask for more than a MicroPython heap holds, all within the limits."""
    noise, rig = Noise(seed), Rig(storage="files", store={"path": folder, "size": 1 << 19})
    words = [b"%02d" % number + b"w" * 230 for number in range(40)]
    wills = [(b"gone", bytes(1500), 3, b"\x18\0\0\0\2"), None]
    hellos = [
        connect(b"%d" % number, 5, False, 0, packets.FOREVER + b"\x22\0\x08", wills[number % 2])
        for number in range(8)
    ]
    requests = [subscribe(5, [b"#"]), subscribe(5, [b"$share/g/#"])]
    requests += [subscribe(5, [b"%d/%s" % (n, word) for n in range(6)]) for word in words]
    for number, word in enumerate(words):
        data = publish(5, word, bytes(number * 60), number % 2, True, 1, b"\x23\0\1")
        requests += data, data
    peers = [Deaf(rig) for _ in hellos]
    choices = noise.take(3 * 300)
    ballast = fill_the_heap(spare_bytes)
    for at in range(0, len(choices), 3):
        peer = peers[choices[at] % 8]
        peer.send(hellos[choices[at] % 8], requests[choices[at + 1] % len(requests)])
        peer.room = choices[at + 2] * 8
        rig.now += 50
        rig.broker.poll()
    ballast.clear()
    for peer in peers:
        peer.hang_up()
    rig.wait(4)
    survivor = rig.connect()
    survivor.subscribe(b"alive")
    survivor.publish(b"alive")
    assert survivor.topics() == [b"alive"] and len(rig.broker.server.clients) == 1
    return rig.counters["refused/memory"], rig.node.store.retained.count


class Deaf:
    """A client that takes no heap, as it keeps nothing of what it is sent."""

    room, connection = 0, None

    def __init__(self, rig):
        self._accept = rig.broker.server.accept

    def send(self, hello, data):
        try:
            if not self.connection:
                self.connection, data = self._accept(self, {}), hello
            self.connection.feed(data)
        except MemoryError:  # as a listener does, or else in feed()'s own first line
            self.hang_up()

    def hang_up(self):
        if self.connection:
            self.connection.close()

    def write(self, buffer, count):
        count = min(count, self.room)
        self.room -= count
        return count

    def close(self):
        self.connection = None


def case_get_without_messaging_waits_for_its_reader_and_leaves_nothing_behind():
    rig = Rig()
    writer, reader, quitter = rig.connect(), rig.connect(), rig.connect()
    topics = [b"state/%02d" % number for number in range(40)]
    for topic in topics:
        writer.publish(topic, b"x" * 200, 1, True)
    router, hooks = rig.node.router, rig.node.hooks
    before = len(router.destinations), len(hooks.services)
    assert reader.subscribe(b"$end") == 0 and reader.subscribe(b"$latest/#") == 0x8F
    for peer in (reader, quitter):
        peer.room = 300
        assert peer.subscribe(b"$get/state/#", 0) == 0
    quitter.hang_up()
    reader.room = 1 << 29
    messages = reader.take()
    assert sorted(message.topic for message in messages[:-1]) == topics
    assert (messages[-1].topic, messages[-1].payload) == (b"$end", b"40")
    assert (len(router.destinations), len(hooks.services)) == (before[0] - 1, before[1])
