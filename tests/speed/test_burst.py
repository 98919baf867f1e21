from pathlib import Path

import pytest

from tests.speed import burst_cases
from tools.kit.processes import board_build, free_port, run_micropython


def test_the_fast_path_changes_no_result_in_viper():
    delivered, refused = run_micropython(Path(burst_cases.__file__), 40, heap="32M").split()
    assert int(delivered) > 10_000 and int(refused) > 100


def test_the_fast_path_changes_no_result_on_cpython():
    delivered, refused = burst_cases.totals(range(100, 110))
    assert delivered > 2_000 and refused > 20


@pytest.mark.parametrize("qos", [0, 1])
def test_steady_routing_between_sockets_allocates_nothing_in_a_boards_build(qos):
    output = run_micropython(
        """
        import micropython, socket, sys
        from midge import Broker
        from midge.clock import Clock
        from tools.flash.nor import NorFlash, nor_medium
        from tools.kit import packets

        port, qos = map(int, sys.argv[-2:])
        broker = Broker({"listeners": [{"port": port}]}, nor_medium(NorFlash(16)), Clock(lambda: 0))
        monitor, sink = broker.node.monitor, bytearray(4096)

        def connect(version, wanted=b"a/+"):
            client = socket.socket()
            client.connect(socket.getaddrinfo("127.0.0.1", port)[0][-1])
            client.setblocking(False)
            client.setsockopt(6, 1, 1)  # TCP_NODELAY
            client.write(packets.connect(b"", version) + packets.subscribe(version, [wanted]))
            return client

        clients = [connect(4), connect(5)]
        bystanders = [connect(4, b"b") for _ in range(4)]  # that are heard in the same turn
        while broker.node.router.trie.count < 6:
            broker.poll(100)
        message = packets.publish(4, b"a/b", bytes(32), qos)
        unwanted = packets.publish(4, b"c", bytes(32))
        burst = message * 16 + b"\\x40\\x02\\x80\\x01" * qos

        def exchange(times):
            for _ in range(times):
                goal = monitor.sent + 32
                for client in bystanders:
                    client.write(unwanted)
                clients[0].write(burst)
                while monitor.sent < goal:
                    broker.poll(100)
                for client in clients:
                    client.readinto(sink)

        def allocated(times):  # also what is freed at once, as the frame of a large function is
            before = micropython.mem_total()
            exchange(times)
            return micropython.mem_total() - before

        exchange(3)
        micropython.heap_lock()  # for what mem_total() misses: a list that grows and shrinks again
        exchange(3)
        micropython.heap_unlock()
        print(allocated(21) - allocated(1))
        """,
        free_port(),
        qos,
        path=[board_build()],
    )
    assert output == "0"
