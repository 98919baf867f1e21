"""A change beside a running store of the default size, under real littlefs on the unix port."""

import json
import os
from binascii import hexlify
from hashlib import sha256

from midge import Broker
from midge.board import change, files
from tools.flash.littlefs import Board

APPLICATION = "/lib/midge_app/midge_app.mpy"
PICO_W_BLOCKS = 212


def send(wanted):
    rows = [[path, hexlify(sha256(data).digest()).decode()] for path, data in wanted.items()]
    plan = json.dumps({"files": rows}).encode()
    change.begin("")
    for number, data in enumerate([plan] + list(wanted.values())):  # noqa: RUF005 (MicroPython)
        for offset in range(0, len(data), 512):
            change.stage("", number, offset, data[offset : offset + 512])
            broker.publish("kept/%d" % (offset % 4096), data[:50], retain=True)
    change.schedule("", hexlify(sha256(plan).digest()).decode())
    broker.close()


def retained():
    found = []
    broker.subscribe("kept/#", lambda message: found.append(message.payload))
    while not broker.poll():
        pass
    return found


with Board("rp2", PICO_W_BLOCKS):
    files.write_text("/midge.json", "s" * 900)
    broker = Broker()
    assert broker.node.store.size > 700 << 10
    for letter in "ab":
        send({"/midge.json": letter.encode() * 900, APPLICATION: letter.encode() * 8000})
        change.at_start("")
        broker = Broker()
        assert change.is_on_trial("") and files.read_text(APPLICATION) == letter * 8000
        change.keep("")
        assert retained() == [letter.encode() * 50] * 8

    send({"/midge.json": b"c" * 900, "/lib/midge_app/package/__init__.mpy": b"c"})
    try:
        for number in range(PICO_W_BLOCKS):
            files.write_text(f"/filler{number}", "f" * 4096)
    except OSError:
        change.at_start("")  # There is no room for the new folder.
    assert "could not be put in place" in change.why_undone("") and not change.is_on_trial("")
    assert files.read_text("/midge.json") == "b" * 900
    assert os.listdir("/lib/midge_app") == ["midge_app.mpy"]
    broker = Broker()
    assert len(retained()) == 8
