"""The SNTP client on the unix port, against a server of our own on loopback."""

import socket

from tools.kit.processes import start_micropython

SCRIPT = """
    import sys
    from midge import Broker
    from midge.clock import EPOCH

    broker = Broker({"store": {"path": sys.argv[-2], "size": 65536}, "ntp": sys.argv[-1]})
    while not broker.node.clock.date():
        broker.poll(100)
    print("date", broker.node.clock.date() + EPOCH)
"""
YEAR_2040 = 2_208_988_800  # past the wrap of NTP's seconds


def answer(nonce, unix_seconds):
    seconds = (unix_seconds + 2_208_988_800) % 2**32
    return b"\x24\x02" + bytes(22) + nonce + bytes(8) + seconds.to_bytes(4) + bytes(4)


def test_only_the_answer_to_its_own_question_sets_the_clock(keep, tmp_path):
    server = keep(socket.socket(type=socket.SOCK_DGRAM))
    server.bind(("127.0.0.1", 0))
    server.settimeout(60)
    board = keep(start_micropython(SCRIPT, tmp_path, f"127.0.0.1:{server.getsockname()[1]}"))
    question, address = server.recvfrom(100)
    assert len(question) == 48 and question[0] == 0x23
    server.sendto(b"short", address)
    server.sendto(answer(bytes(8), YEAR_2040 - 10**8), address)
    server.sendto(answer(question[40:], YEAR_2040), address)
    assert 0 <= int(board.wait_for("date").split()[1]) - YEAR_2040 < 60
