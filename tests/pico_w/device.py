"""A device on the emulated network: stock paho with a persistent session, which comes back."""

import socket
import struct

from midge_host.sim.client import Recorder
from tests.pico_w.site import PORT
from tools.pico.network import BOARD

_KEEPALIVE_SECONDS = 120  # which paho counts in this computer's time, however slow the emulator
_UNANSWERED_MAX = 4


class Device:
    """`acknowledged` and `received` are sets of (topic, payload), and outlast its restarts."""

    def __init__(self, site, name, version):
        self.name, self.version = name, version
        self.address = site.network.add_device()
        self.acknowledged, self.received = set(), set()
        self.granted = []  # the answer to each filter
        self.sessions_present = []  # the flag in each CONNACK that let it in
        self.refusals = []  # of publications
        self._password = site.passwords["device"]
        self.is_connected = False
        self._readings = 0
        self._paho = None

    def power_on(self):
        recorder = Recorder(self.name, self.version, persistent=True, reconnect=True)
        recorder.on_connack = self._on_connack
        recorder.on_disconnect = lambda _: setattr(self, "is_connected", False)
        recorder.on_suback = lambda _, reasons: self.granted.extend(reasons)
        self._unanswered, self._answers = {}, recorder.answers
        self._paho = client = recorder.paho
        client.username_pw_set("device", self._password)
        client.will_set(f"boat/{self.name}/status", "offline", 1, retain=True)
        client.reconnect_delay_set(1, 1)
        client.on_message = lambda _, __, each: self.received.add((each.topic, each.payload))
        client.connect_async(
            BOARD, PORT, _KEEPALIVE_SECONDS, self.address, **recorder.session_options
        )
        client.loop_start()

    def power_off(self):
        """Forget the connection. If the device has vanished, the board hears nothing of it."""
        if self._paho:
            if sock := self._paho.socket():
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._paho.disconnect()
            self._paho.loop_stop()
            self.pending()
            self._paho, self.is_connected = None, False

    def subscribe(self, filters):
        self._paho.subscribe([(each, 1) for each in filters])

    def publish(self, topic, payload, retain=False):
        self._unanswered[self._paho.publish(topic, payload, 1, retain).mid] = topic, payload

    def report(self, insists=False):
        """Publish the next reading, unless too many are unanswered."""
        if self._paho and (insists or self.pending() < _UNANSWERED_MAX):
            self._readings += 1
            self.publish(f"boat/{self.name}/reading", b"%032d" % self._readings)

    def pending(self):
        """Note the answers that have come, and return how many are still to come."""
        for packet_id in self._unanswered.keys() & set(self._answers):
            message, reason = self._unanswered.pop(packet_id), self._answers.pop(packet_id)
            if reason.is_failure:
                self.refusals.append((message, reason))
            else:
                self.acknowledged.add(message)
        return len(self._unanswered)

    def _on_connack(self, flags, reason):
        if not reason.is_failure:
            self.sessions_present.append(flags.session_present)
            self.is_connected = True
