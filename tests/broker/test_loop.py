"""MicroPython's loop and its UDP socket, when the heap is short."""

import socket

from tools.kit.processes import free_port, run_micropython


def test_a_handler_that_always_fails_starves_no_other():
    script = """
        import socket, sys
        from midge.clock import Clock
        from midge.io.loop import Loop

        loop, calls = Loop(Clock()), []

        def fail(name):
            calls.append(name)
            raise MemoryError

        for port in sys.argv[1:]:
            sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            address = socket.getaddrinfo("127.0.0.1", int(port))[0][-1]
            sock.bind(address)
            sock.sendto(b"unread", address)
            loop.watch(sock, lambda events, port=port: fail(port))
        for _ in range(6):
            loop.wait(1000)
            try:
                loop.dispatch()
            except MemoryError:
                pass
        print(*[calls.count(port) for port in sys.argv[1:]])
    """
    assert run_micropython(script, *(free_port(socket.SOCK_DGRAM) for _ in range(3))) == "2 2 2"


def test_a_short_datagram_is_read_when_the_heap_has_no_gap_for_a_long_one(tmp_path):
    script = """
        import gc, socket, sys
        from midge import Broker
        from midge.io import udp

        broker = Broker({"store": {"path": sys.argv[2], "size": 65536}})
        address = socket.getaddrinfo("127.0.0.1", int(sys.argv[1]))[0][-1]
        sock = udp._Socket(broker.node, broker.loop, None, address)
        sock.receive = lambda datagram, *_: print(datagram)
        sock.sendto(b"short", address)
        broker.loop.wait(1000)
        blocks = [None] * 4000
        try:
            for index in range(len(blocks)):
                blocks[index] = bytes(400)
        except MemoryError:
            for index in range(0, len(blocks), 4):
                blocks[index] = None
        broker.loop.dispatch()
        print(broker.node.monitor.is_heap_short)
    """
    printed = run_micropython(script, free_port(socket.SOCK_DGRAM), tmp_path, heap="1M")
    assert printed.splitlines() == ["b'short'", "True"]
