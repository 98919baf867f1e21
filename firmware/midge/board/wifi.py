"""Keeps a board on its Wi-Fi network, offers one of its own, or both. Never waits for either.

Stock firmware answers mDNS for the host name, so on a network that it joins it is NAME.local.
"""

import sys

import network

from midge.board import hostname
from midge.compat import TYPE_CHECKING, const
from midge.errors import MidgeError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, Protocol

    from midge.core.node import Node
    from midge.settings import Settings, Table

    class Listener(Protocol):
        def open(self) -> None: ...
        def close(self) -> None: ...


_JOIN_SECONDS = const(20)  # After so long, an attempt to join is made afresh.
_RETRY_SECONDS = const(3)  # The wait is shorter if the radio has given up by itself.
_NO_NETWORK = const(-2)  # A Pico W gives up with this status. An ESP32 keeps trying.


def switch_on(settings: "Settings") -> None:
    wifi = settings["wifi"]
    network.hostname(hostname(settings["name"]))  # An interface reads it once, as it comes up.
    if "country" in wifi:
        network.country(wifi["country"])
    if offer := wifi.get("access_point"):
        radio: Any = network.WLAN(network.WLAN.IF_AP)
        # An ESP32 takes settings only while it is active. A Pico W reads them as it becomes so.
        radio.active(sys.platform == "esp32")
        radio.config(ssid=offer["ssid"], key=offer["password"], security=radio.SEC_WPA_WPA2)
        radio.active(True)
    if "ssid" in wifi:
        network.WLAN(network.WLAN.IF_STA).active(True)


def install(node: "Node", listeners: "Sequence[Listener]", settings: "Settings") -> None:
    if "ssid" in settings["wifi"]:
        node.hooks.chores.append(Station(node, listeners, settings["wifi"]).check)


class Station:
    def __init__(self, node: "Node", listeners: "Sequence[Listener]", wifi: "Table") -> None:
        self._node, self._listeners = node, listeners
        self._radio: Any = network.WLAN(network.WLAN.IF_STA)
        self._credentials = wifi["ssid"], wifi.get("password", "")
        self._joined = self._reported_failure = self._must_reopen = False
        self._saves_power = True  # That is the radio's default, and delays every packet.
        self._seconds_left = 0

    def check(self) -> None:
        event = self._node.monitor.event
        ssid = self._credentials[0]
        if self._saves_power:
            self._stop_saving_power()
        if self._radio.isconnected() != self._joined:
            self._joined = not self._joined
            # Espressif says to open sockets again. A Pico W's listeners outlast an outage.
            self._must_reopen = self._joined and sys.platform == "esp32"
            self._reported_failure = False
            if self._joined:
                event("wifi/up", "joined %r as %s" % (ssid, self._radio.ifconfig()[0]), True)
            else:
                self._seconds_left = 0
                event("wifi/down", "lost the network %r" % ssid, True)
        if self._must_reopen:
            self._reopen_listeners()
        if self._joined:
            return
        self._seconds_left -= 1
        if self._radio.status() == _NO_NETWORK and self._seconds_left > _RETRY_SECONDS:
            self._seconds_left = _RETRY_SECONDS
        if self._seconds_left == 0 and not self._reported_failure:
            self._reported_failure = True
            event("wifi/failed", "cannot join %r: %s" % (ssid, self._cause()), True)
        if self._seconds_left <= 0:
            self._seconds_left = _JOIN_SECONDS
            try:
                self._radio.disconnect()  # An ESP32 refuses connect() while it is still trying.
                self._radio.connect(*self._credentials)
            except OSError:
                self._node.monitor.count("wifi/error")

    def _stop_saving_power(self) -> None:
        try:
            self._radio.config(pm=self._radio.PM_NONE)
        except OSError:
            return  # An ESP32 refuses while it is connecting, as it may be after a soft reset.
        self._saves_power = False

    def _cause(self) -> str:
        status = self._radio.status()
        if status == network.STAT_WRONG_PASSWORD:
            return "wrong password"
        return "not in range" if status == network.STAT_NO_AP_FOUND else "status %d" % status

    def _reopen_listeners(self) -> None:
        self._must_reopen = False
        for listener in self._listeners:
            listener.close()
            try:
                listener.open()
            except MidgeError:  # Dead connections may hold every socket for a while yet.
                self._must_reopen = True
