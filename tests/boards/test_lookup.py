"""A board's DNS client on the unix port, against a server of our own on loopback."""

import socket

from tools.kit.processes import free_port, run_micropython

SCRIPT = r"""
import select, socket, sys
from midge.board.lookup import Lookup

QUESTION = b"\6broker\4test\0\0\1\0\1"
ALIAS = b"\xc0\x0c\0\5\0\1\0\0\0\1\0\4" + b"\1a\xc0\x13"  # It is as long as an address.
FIELDS = b"\0\1\0\1\0\0\0\1\0\4"
ADDRESS, WRONG = FIELDS + bytes([192, 0, 2, 7]), b"\xc0\x0c" + FIELDS + bytes([192, 0, 2, 66])

place, buffer = ("127.0.0.1", int(sys.argv[-1])), memoryview(bytearray(1024))
server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
server.bind(socket.getaddrinfo(*place)[0][-1])

def reply(number, records, question=QUESTION):
    counts = bytes([0, 1, 0, len(records), 0, 0, 0, 0])
    return number + b"\x81\x80" + counts + question + b"".join(records)

def outcome(lookup, now=0):
    try:
        found = lookup.poll(now, buffer)
    except OSError as error:
        return error
    return found and socket.inet_ntop(*socket.sockaddr(found)[:2])

def answer(lookup, datagram, client):
    server.sendto(datagram, client)
    waiting = select.poll()
    waiting.register(lookup._socket, select.POLLIN)
    waiting.poll()
    return outcome(lookup)

for records in (
    [ALIAS, b"\1a\xc0\x13" + ADDRESS],
    [b"\6broker\4test\0" + ADDRESS],
    [],
    [ALIAS, b"\xc0\x0c" + ADDRESS[:-1]],
    [b"\x3fcut short"],
):
    lookup = Lookup("Broker.test", 8883, place)
    assert outcome(lookup) is None
    asked, client = server.recvfrom(512)
    assert asked[12:] == QUESTION
    for stray in (
        b"short",
        asked,
        reply(bytes([asked[0] ^ 1, asked[1]]), [WRONG]),
        reply(asked[:2], [WRONG], QUESTION.replace(b"test", b"best")),
    ):
        assert answer(lookup, stray, client) is None
    print(answer(lookup, reply(asked[:2], records, QUESTION.upper()), client))

lookup = Lookup("silent.test", 8883, place)
for now in 0, 1500, 3000, 4500:
    assert outcome(lookup, now) is None and b"silent" in server.recv(512)
print(outcome(lookup, 6000))
"""


def test_only_a_whole_answer_to_its_own_question_gives_an_address():
    assert run_micropython(SCRIPT, free_port(socket.SOCK_DGRAM)).splitlines() == [
        *["192.0.2.7"] * 2,
        *["DNS has no address for Broker.test"] * 3,
        "no answer from DNS for silent.test",
    ]
