"""Runs on a Pico: floods its store through three passes of compaction. Prints the longest turn."""

from io import BytesIO
from time import ticks_diff, ticks_ms  # type: ignore[attr-defined]

from midge.launch import load_settings, open_broker
from midge.mqtt.wire import packet, sized

_MESSAGES_A_TURN = 8
_PASSES = 3
_TURNS_MAX = 2000


def main(qos: int, retain: bool) -> None:
    broker = open_broker(load_settings())
    node = broker.node
    node.log = len  # The store is meant to be full, so the warning is no news.
    output = BytesIO(bytearray(2048))
    client = broker.server.accept(output, {})  # type: ignore[arg-type]
    client.feed(packet(0x10, sized(b"MQTT") + b"\5\2\0\0\0" + sized(b"flood")))
    head = sized(b"flood/value") + b"\0\1" * qos + b"\0"
    longest = passes = 0
    for turn in range(_TURNS_MAX):
        payloads = [b"%32d%32d" % (turn, number) for number in range(_MESSAGES_A_TURN)]
        data = b"".join([packet(0x30 | qos << 1 | retain, head + each) for each in payloads])
        output.seek(0)
        was_compacting, began = node.store.compactor.is_running, ticks_ms()
        client.feed(data)
        broker.poll()
        longest = max(longest, ticks_diff(ticks_ms(), began))
        passes += was_compacting and not node.store.compactor.is_running
        if passes == _PASSES:
            broker.close()
            print(longest / 1000)
            return
    raise AssertionError("the flood did not make the store compact")
