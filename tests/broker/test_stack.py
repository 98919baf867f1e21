"""A Pico's C stack holds about 30 Python calls, and compacting the store takes 13 of them."""

import pytest

from tools.kit.processes import Midge, free_port
from tools.pico.emulator import Pico, flash_image, frozen_program

pytestmark = [pytest.mark.pico, pytest.mark.timeout(900)]

MAIN = b"""
from midge.launch import open_broker, serve

def boot():
    uplink = {"export": ["unused"], "via": [{"type": "console"}]}
    broker = open_broker({"store": {"size": 65536}, "uplink": uplink})

    def helper(payload):
        for number in range(12):
            broker.publish("state/%d" % (number & 1), (payload + bytes([number])) * 250, 1, True)

    def on_command(message):
        try:
            helper(message.payload)
            broker.publish("result", "done")
        except Exception as error:
            broker.publish("result", repr(error), 0)

    broker.subscribe("command", on_command)
    serve(broker)

boot()
"""


def test_a_callback_for_a_message_from_the_cable_has_stack_to_compact_the_store(keep, connect):
    pico, port = (
        keep(Pico(flash_image({"main.py": MAIN}, program=frozen_program(messaging=True)))),
        free_port(),
    )
    keep(Midge("proxy", "--device", pico.url, "--port", port)).wait_for("ready", 240)
    client = connect(port)
    client.subscribe("result")
    for number in range(4):
        client.publish("command", f"{number:010}")
        assert client.wait_for(number + 1)[-1].payload == b"done"
