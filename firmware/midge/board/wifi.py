"""Keeps a board on its Wi-Fi network, offers one of its own, or both. Never waits for either.

Stock firmware answers mDNS for the host name, so on a network that it joins it is NAME.local.
"""

import sys

import network

from midge.board import hostname
from midge.compat import TYPE_CHECKING, const
from midge.errors import MidgeError

if TYPE_CHECKING:
    from typing import Any

    from midge.broker import Broker

_JOIN_SECONDS = const(20)  # before an attempt is given up and made afresh
_RETRY_SECONDS = const(3)  # if the radio has given up by itself
_NO_NETWORK = const(-2)  # a Pico W then does; an ESP32 keeps trying, and has another number


def _offer(ssid: str, password: str) -> None:
    radio: Any = network.WLAN(network.WLAN.IF_AP)
    # An ESP32 takes settings only while it is active. A Pico W reads them as it becomes so.
    radio.active(sys.platform == "esp32")
    radio.config(ssid=ssid, key=password, security=radio.SEC_WPA_WPA2)
    radio.active(True)


class Wifi:
    def __init__(self, broker: "Broker", settings: "dict[str, Any]") -> None:
        wifi = settings["wifi"]
        self._broker = broker
        self._credentials = wifi.get("ssid"), wifi.get("password", "")
        self._joined = self._complained = False
        self._deaf = False  # a listener is waiting to be opened again
        self._dozes = True  # Power saving is on, which delays every packet.
        self._patience = 0  # seconds
        self._checked_at = -1
        self.radio: Any = None
        # First, as an interface reads it once, when it comes up.
        network.hostname(hostname(settings.get("name", "midge")))
        if "country" in wifi:
            network.country(wifi["country"])
        if "access_point" in wifi:
            _offer(wifi["access_point"]["ssid"], wifi["access_point"]["password"])
        if "ssid" in wifi:
            self.radio = network.WLAN(network.WLAN.IF_STA)
            self.radio.active(True)

    def tick(self, now: int) -> int:
        uptime = self._broker.node.clock.uptime
        if self.radio and uptime != self._checked_at:
            self._checked_at = uptime
            self._check()
        return 1000

    def _check(self) -> None:
        event = self._broker.node.monitor.event
        ssid = self._credentials[0]
        if self._dozes:
            self._stay_awake()
        if self.radio.isconnected() != self._joined:
            self._joined = not self._joined
            # Espressif says to open sockets again. A Pico W's listeners outlast an outage.
            self._deaf = self._joined and sys.platform == "esp32"
            self._complained = False
            if self._joined:
                event("wifi/up", "joined %r as %s" % (ssid, self.radio.ifconfig()[0]), True)
            else:
                self._patience = 0
                event("wifi/down", "lost the network %r" % ssid, True)
        if self._deaf:
            self._reopen_listeners()
        if self._joined:
            return
        self._patience -= 1
        if self.radio.status() == _NO_NETWORK and self._patience > _RETRY_SECONDS:
            self._patience = _RETRY_SECONDS
        if self._patience == 0 and not self._complained:
            self._complained = True
            event("wifi/failed", "cannot join %r: %s" % (ssid, self._cause()), True)
        if self._patience <= 0:
            self._patience = _JOIN_SECONDS
            try:
                self.radio.disconnect()  # An ESP32 refuses connect() while it is still trying.
                self.radio.connect(*self._credentials)
            except OSError:
                self._broker.node.monitor.count("wifi/error")

    def _stay_awake(self) -> None:
        try:
            self.radio.config(pm=self.radio.PM_NONE)
        except OSError:
            return  # An ESP32 refuses while it is connecting, as it may be after a soft reset.
        self._dozes = False

    def _cause(self) -> str:
        status = self.radio.status()
        if status == network.STAT_WRONG_PASSWORD:
            return "wrong password"
        return "not in range" if status == network.STAT_NO_AP_FOUND else "status %d" % status

    def _reopen_listeners(self) -> None:
        self._deaf = False
        for listener in self._broker.listeners:
            listener.close()
            try:
                listener.open()
            except MidgeError:  # Dead connections may hold every socket for a while yet.
                self._deaf = True
