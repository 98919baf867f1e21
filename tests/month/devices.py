"""Devices on paho, which does their resending. One thread drives them all, while it waits."""

import select
import socket
import time
from contextlib import suppress

from midge_host.common.waiting import PATIENCE_SECONDS
from midge_host.sim.client import Recorder

_REDIAL_SECONDS = 0.2


class Network:
    def __init__(self, check):
        """check() raises if waiting has become pointless."""
        self.devices = []
        self._check = check

    def wait(self, condition, what, seconds=PATIENCE_SECONDS):
        """Serve every device until the condition holds. `what` says which promise that keeps."""
        if not self.serve(condition, seconds):
            raise AssertionError(f"waited {seconds:g} s for {what() if callable(what) else what}")

    def serve(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            sockets = {device.paho.socket(): device for device in self.devices}
            sockets.pop(None, None)
            writing = [each for each, device in sockets.items() if device.paho.want_write()]
            readable, writable, _ = select.select(sockets, writing, [], 0.01)
            for ready in {*readable, *writable}:
                sockets[ready].paho.loop(0)
            if not readable:
                self._check()
            for device in self.devices:
                if device.redials and not device.paho.socket():
                    device.dial()
        return True


class Device(Recorder):
    """An MQTT client. `filters` are subscribed to whenever the broker has no session for it."""

    def __init__(
        self, network, port, name, password=None, *, filters=(), qos=1, mqtt5=False,
        persistent=False, in_flight=20, redials=True, has_will=False,
    ):  # fmt: skip
        super().__init__(name, 5 if mqtt5 else 4, persistent)
        self.name, self.redials = name, redials
        self.unanswered = set()
        self.connections = 0
        self.is_ready = self.was_refused = False
        self.on_ready = lambda: None
        self._network, self._has_will = network, has_will
        self._filters = [(text, qos) for text in filters]
        self._dials, self._dialled_at = 0, -_REDIAL_SECONDS
        if password:
            self.paho.username_pw_set("device", password)
        self.paho.max_inflight_messages_set(in_flight)
        self.paho.connect_async("127.0.0.1", port, keepalive=0)  # The board's time jumps.
        network.devices.append(self)

    def dial(self):
        if self.redials and time.monotonic() < self._dialled_at + _REDIAL_SECONDS:
            return
        self._dials, self._dialled_at = self._dials + 1, time.monotonic()
        self.is_ready = self.was_refused = False
        if self._has_will:  # No two are alike, so that each can be followed.
            self.paho.will_set(f"{self.name}/gone", self._dials, 1)
        with suppress(OSError):
            self.paho.reconnect()
            self.paho.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def try_to_join(self):
        """Return whether it was let in, with all its filters."""
        self.dial()
        self._network.wait(
            lambda: self.is_ready or self.was_refused or not self.paho.socket(),
            f"an answer to {self.name}",
        )
        return self.is_ready

    def join(self):
        assert self.try_to_join(), f"{self.name} was turned away"
        return self

    def send(self, topic, payload, qos=1, retain=False):
        """Return the packet id."""
        packet_id = self.paho.publish(topic, payload, qos, retain).mid
        if qos:
            self.unanswered.add(packet_id)
        return packet_id

    def finish(self, but=0):
        """Wait until all of its messages are answered, but for so many."""
        self._network.wait(
            lambda: len(self.unanswered) <= but,
            lambda: (
                f"answers to {len(self.unanswered)} messages of {self.name}, "
                f"which has connected {self.connections} times"
            ),
        )

    def subscribe(self, filters):
        """Return whether all were granted."""
        packet_id = self.paho.subscribe([(text, 1) for text in filters])[1]
        self._network.wait(lambda: packet_id in self.answers, f"a SUBACK for {self.name}")
        return not self.answers.pop(packet_id).is_failure

    def leave(self):
        """Say goodbye, and wait until the broker has freed its slot."""
        self._network.devices.remove(self)
        if self.paho.socket():
            with self.paho.socket().dup() as line, suppress(ConnectionError):
                self.paho.disconnect()
                line.settimeout(PATIENCE_SECONDS)
                while line.recv(4096):
                    pass

    def die(self):
        self._network.devices.remove(self)
        if self.paho.socket():
            self.paho.socket().close()

    def on_connack(self, flags, reason):
        super().on_connack(flags, reason)
        self.connections += 1
        self.was_refused = reason.is_failure
        if self._filters and not (self.session_present or self.was_refused):
            self.paho.subscribe(self._filters)
        else:
            self._become_ready_unless_refused()

    def on_suback(self, packet_id, reasons):
        super().on_suback(packet_id, reasons)
        if not self.is_ready:
            self.was_refused = self.answers[packet_id].is_failure
            self._become_ready_unless_refused()

    def on_answer(self, packet_id, reason):
        super().on_answer(packet_id, reason)
        self.unanswered.discard(packet_id)

    def on_disconnect(self, reason):
        self.is_ready = False

    def _become_ready_unless_refused(self):
        if not self.was_refused:
            self.is_ready = True
            self.on_ready()
