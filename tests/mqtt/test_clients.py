"""Real clients and real sockets, against the unix port."""

import hashlib
import subprocess

import pytest

from midge_host.settings.passwords import hash_password
from midge_host.sim import runtimes
from tools.kit import packets
from tools.kit.processes import Process, free_port, run_micropython, run_midge
from tools.kit.umqtt import umqtt_folder


@pytest.mark.parametrize("version", ["mqttv31", "mqttv311", "mqttv5"])
def test_the_mosquitto_clients(serve, keep, connect, version):
    port = serve(users=[{"name": "ann", "password": hash_password("sesame", 10)}])
    common = ["-h", "127.0.0.1", "-p", str(port), "-V", version, "-u", "ann", "-P", "sesame"]
    publish = [runtimes.mosquitto("mosquitto_pub"), *common, "-t", "a/b", "-q", "2"]
    subscribe = [
        runtimes.mosquitto("mosquitto_sub"),
        *common,
        "-t",
        "a/#",
        "-q",
        "2",
        "-c",
        "-i",
        "s",
    ]
    lines = [str(number) for number in range(100)]
    subprocess.run([*subscribe, "-E"], check=True, timeout=60)
    subprocess.run([*publish, "-l"], input="\n".join(lines), text=True, check=True, timeout=60)
    reader = keep(Process(*subscribe, "-C", len(lines)))
    assert reader.wait() == 0
    assert reader.lines == lines


def test_a_slow_hash_does_not_stop_the_loop(serve, dial):
    slow = f"pbkdf2-sha256:100000000:00:{'00' * 32}"
    users = [{"name": "ann", "password": hash_password("é", 300)}, {"name": "bo", "password": slow}]
    port = serve(users=users)
    ann = dial(port)
    assert ann.exchange(packets.connect(login=(b"ann", "é".encode())))[0][1][1] == 0
    dial(port).send(packets.connect(login=(b"bo", b"x")))
    for _ in range(5):
        assert ann.exchange() == []


def test_passwd_makes_a_hash_that_the_settings_take(start, connect):
    line = run_midge("passwd", input="open sesame\n").stdout
    rounds, salt, key = line.split('"')[1].split(":")[1:]
    assert (
        hashlib.pbkdf2_hmac("sha256", b"open sesame", bytes.fromhex(salt), int(rounds)).hex() == key
    )
    port = start("sim", settings=f'[[users]]\nname = "ann"\n{line}').port
    ann = connect(port, login=("ann", "open sesame"))
    assert (ann.connack, connect(port).connack) == (0, 0x87)


def test_a_64_kib_message_passes_through_a_heap_that_could_not_hold_it(tmp_path):
    output = run_micropython(
        """
        import gc, socket, sys
        from hashlib import sha256
        from midge import Broker
        from tools.kit import packets
        from tools.kit.rig import fill_the_heap

        port, piece = int(sys.argv[-1]), bytes(range(256))
        broker = Broker({"store": {"path": sys.argv[-2]}, "listeners": [{"port": port}]})

        def dial(*hello):
            client = socket.socket()
            client.connect(socket.getaddrinfo("127.0.0.1", port)[0][-1])
            client.setblocking(False)
            client.write(b"".join(hello))
            return client

        def read(client, size):
            while size:
                broker.poll(1)
                data = client.read(min(size, 512)) or b""
                size -= len(data)
                yield data

        def digest(client, head_bytes):
            list(read(client, head_bytes))
            total = sha256()
            for data in read(client, 65536):
                total.update(data)
            return total.digest().hex()

        away = dial(packets.connect(b"away", 4, False), packets.subscribe(4, [b"a"]))
        away.write(packets.GOODBYE)
        list(read(away, 9))
        ballast = fill_the_heap(40_000)
        print(gc.mem_free())

        head = b"\\x33" + packets.number(5 + 65536) + b"\\0\\1a\\0\\1"  # retained, at QoS 1
        writer = dial(packets.connect(b"", 4), head)
        for _ in range(256):
            writer.write(piece)
            broker.poll(1)
        print(b"".join(read(writer, 8)).hex())
        print(digest(dial(packets.connect(b"away", 4, False)), 4 + 9))
        print(digest(dial(packets.connect(b"", 4), packets.subscribe(4, [b"#"])), 9 + 9))
        """,
        tmp_path / "store",
        free_port(),
        heap="1M",
    )
    free, answers, queued, retained = output.split()
    assert int(free) < 65536
    assert answers == "20020000" + "40020001"
    assert queued == retained == hashlib.sha256(bytes(range(256)) * 256).hexdigest()


def test_a_socket_that_is_never_read_delays_nobody(serve, dial):
    port = serve()
    stalled, reader = dial(port), dial(port)
    for client in (stalled, reader):
        client.exchange(packets.connect() + packets.subscribe(5, [b"a"], 0))
    message = packets.publish(5, b"a", bytes(1900))
    for _ in range(5000):  # more than the kernel holds for the other
        reader.send(message)
        assert reader.read()[0] == 0x30
    assert 0 < len(stalled.exchange()) < 5000


def test_a_client_that_is_still_writing_learns_why_it_was_closed(serve, dial):
    client = dial(serve())
    client.exchange(packets.connect())
    client.send(packets.publish(5, b"a", bytes(1 << 20))[:-1])
    assert client.read() == (0xE0, b"\x95")
    assert client.socket.recv(1) == b""  # in time, and not by a reset


def test_a_mosquitto_bridge_with_its_default_settings(serve, keep, connect, tmp_path):
    port = serve()
    watcher = connect(port)
    watcher.subscribe("$SYS/broker/connection/+/state")
    (tmp_path / "bridge.conf").write_text(
        f"listener {free_port()} 127.0.0.1\n"
        f"connection midge\naddress 127.0.0.1:{port}\nrestart_timeout 1\ntopic a/# out 1\n"
    )
    keep(Process(runtimes.mosquitto(), "-c", tmp_path / "bridge.conf"))
    assert watcher.wait_for(1)[0].payload == b"1"


@pytest.mark.parametrize("version", ["mqttv31", "mqttv311"])
def test_a_mosquitto_bridge_gets_no_echo_and_keeps_retain_flags(
    serve, keep, connect, tmp_path, version
):
    port, far_port = serve(), free_port()
    near = connect(port)
    near.subscribe("$SYS/broker/connection/+/state")
    (tmp_path / "bridge.conf").write_text(
        f"listener {far_port} 127.0.0.1\nallow_anonymous true\nconnection midge\n"
        f"address 127.0.0.1:{port}\nbridge_protocol_version {version}\ntopic # both 1\n"
    )
    near.publish("ready", b"ready", 1, True)
    keep(Process(runtimes.mosquitto(), "-c", tmp_path / "bridge.conf"))
    near.wait_for(1)
    far = connect(far_port)
    far.subscribe("#", retainAsPublished=True)
    far.wait_for(1)
    near.subscribe("far/#", retainAsPublished=True)
    far.publish("far/state", b"theirs", 1, True)
    assert near.wait_for(2)[1].retain
    near.publish("near/state", b"ours", 1, True)  # An echo would come before this.
    heard = [(message.payload, message.retain) for message in far.wait_for(3)[1:]]
    assert heard == [(b"theirs", True), (b"ours", True)]


@pytest.mark.parametrize("count", [40, 1000])
def test_a_client_that_ignores_receive_maximum(serve, connect, count):
    port = serve(limits={"window": 8})
    reader = connect(port)
    reader.subscribe("a", 2)
    writer = connect(
        port, "writer", persistent=True, prepare=lambda paho: paho.max_inflight_messages_set(0)
    )
    sent = [writer.paho.publish("a", b"%d" % number, 2) for number in range(count)]
    assert [writer.answer(message.mid).value for message in sent] == [0] * count
    assert [int(message.payload) for message in reader.wait_for(count)] == list(range(count))


def test_a_long_token_logs_in_and_a_longer_one_is_told_why_not(serve, connect):
    token = "t" * 2000
    users = [{"name": "ann", "password": hash_password(token, 10)}]
    port = serve(users=users, limits={"buffer_bytes": 1024})
    for password, code in ((token, 0), (token * 20, 0x95)):
        ann = connect(port, login=("ann", password))
        assert ann.connack == code


def test_umqtt_simple(serve):
    port = serve(users=[{"name": "ann", "password": hash_password("sesame", 10)}])
    output = run_micropython(
        """
        import sys
        from umqtt.simple import MQTTClient

        def dial(name):
            client = MQTTClient(name, "127.0.0.1", int(sys.argv[-1]), "ann", "sesame")
            client.set_callback(lambda topic, payload: print(topic.decode(), len(payload)))
            client.set_last_will("a/gone", "bye", qos=1)
            print(client.connect(clean_session=False))
            return client

        reader, writer = dial("reader"), dial("writer")
        writer.publish("a/kept", "x", retain=True, qos=1)
        reader.subscribe("a/#", 1)
        reader.wait_msg()
        reader.ping()
        reader.wait_msg()
        reader.disconnect()
        reader = dial("reader")
        writer.publish("a/large", bytes(30000), qos=1)
        reader.wait_msg()
        writer.sock.close()
        reader.wait_msg()
        """,
        port,
        path=[umqtt_folder()],
    )
    assert output.splitlines() == ["0", "0", "a/kept 1", "1", "a/large 30000", "a/gone 3"]
