"""A board around the real firmware: its clock, poll, radio and watchdog, all in fake time."""

import sys

from fake_board.sockets import POLLNVAL, Stack

PERIOD = 1 << 30


class Reset(BaseException):
    """The board has been reset."""


class Module:
    """Stands in for a module, with the real one behind it."""

    def __init__(self, real=None, **members):
        self._real = real
        for name, member in members.items():
            setattr(self, name, member)

    def __getattr__(self, name):
        return getattr(self._real, name)


class Radio:
    IF_STA, IF_AP, PM_NONE, SEC_WPA_WPA2 = 0, 1, 0, 4

    def __init__(self, board):
        self.board = board
        self.is_active = False
        self.options = {}
        self.offered = None  # the options that the access point is on the air with
        self.credentials = None
        self.mdns_name = None  # the host name at the moment when it came up

    def active(self, on):
        if on and not self.is_active:
            self.offered = dict(self.options)
            self.mdns_name = self.board.hostname
        self.is_active = on

    def config(self, **options):
        if self.board.platform == "esp32":
            if not self.is_active:
                raise OSError("Wifi Invalid Mode")
            if self.credentials and not self.isconnected():
                raise OSError("Wifi Internal State Error")
            self.offered.update(options)
        self.options.update(options)

    def connect(self, *credentials):
        if self.credentials and self.board.platform == "esp32":
            raise OSError("Wifi Internal Error")
        self.credentials = credentials
        self.joined_on_air = self.board.network  # A Pico W does not try again by itself.

    def disconnect(self):
        self.credentials = None

    def isconnected(self):
        return bool(self.credentials) and self.credentials == self.joined_on_air

    def status(self):
        return self.board.statuses[not self.board.network]

    def ifconfig(self):
        return "192.0.2.1", "255.255.255.0", "192.0.2.254", "192.0.2.254"


class Poll:
    def __init__(self, board):
        self.board = board
        self.watched = {}

    def register(self, stream, events=5):
        self.watched[stream] = events

    def unregister(self, stream):
        del self.watched[stream]

    def ipoll(self, timeout_ms):
        while True:
            watched = self.watched.items()
            ready = [(each, each.events() & (events | POLLNVAL)) for each, events in watched]
            ready = [pair for pair in ready if pair[1]]
            if ready or timeout_ms <= 0:
                return ready
            step = min(timeout_ms, self.board.poll_step_ms)
            self.board.sleep_ms(step)
            timeout_ms -= step

    poll = ipoll


class Board:
    def __init__(self, platform, start_ms=PERIOD - 20_000):
        self.platform = platform
        self.now = start_ms  # By default, ticks wrap 20 s into every test.
        self.poll_step_ms = 10
        self.network = ("shed", "correct horse")  # what is on the air
        self.statuses = (-3, -2) if platform == "rp2" else (202, 201)  # wrong password, no network
        self.hostname = None
        self.stack = Stack()
        self.radios = [Radio(self), Radio(self)]
        self.on_tick = [self.stack.exchange]
        self.watchdog_ms = self._fed_at = 0
        self._timer = None

        radio = lambda number=0: self.radios[number]  # noqa: E731
        wlan = type("WLAN", (Radio,), {"__new__": lambda _, number=0: radio(number)})
        self.sys = Module(sys, platform=platform)
        self.machine = Module(WDT=self._watchdog, Timer=self._start_timer, mem32=self)
        self.machine.reset = self._reset
        sys.modules.update(
            sys=self.sys,
            machine=self.machine,
            esp32=Module(
                Partition=Module(TYPE_DATA=1, find=lambda kind, label: []),
                idf_heap_info=self.stack.idf_heap_info,
            ),
            socket=self.stack,
            select=Module(poll=lambda: Poll(self), POLLIN=1, POLLOUT=4),
            network=Module(
                WLAN=wlan,
                hostname=lambda name: setattr(self, "hostname", name),
                STAT_WRONG_PASSWORD=self.statuses[0],
                STAT_NO_AP_FOUND=self.statuses[1],
            ),
            time=Module(
                ticks_ms=lambda: self.now % PERIOD,
                ticks_diff=lambda a, b: (a - b + PERIOD // 2) % PERIOD - PERIOD // 2,
                # Each port's epoch, and the date that it makes up at power-on.
                time=lambda: (1609459200 if platform == "rp2" else 0) + self.now // 1000,
                sleep=lambda seconds: self.sleep_ms(seconds * 1000),
            ),
        )

    def sleep_ms(self, duration):
        while duration > 0:
            step = min(duration, 500)
            duration -= step
            self.now += step
            for action in self.on_tick:
                action()
            if self.watchdog_ms and self.now - self._fed_at > self.watchdog_ms:
                self._reset()
            if self._timer and self.now // 1000 != (self.now - step) // 1000:
                self._timer(None)

    def lose_network(self):
        self.network = self.radios[0].joined_on_air = None

    def _reset(self):
        raise Reset

    def _watchdog(self, timeout):
        assert self.platform != "rp2" or timeout <= 8388
        self.watchdog_ms, self._fed_at = timeout, self.now
        return Module(feed=lambda: setattr(self, "_fed_at", self.now))

    def _start_timer(self, number, period, callback):
        self._timer = callback
        return Module(deinit=lambda: setattr(self, "_timer", None))

    def __setitem__(self, address, value):
        assert (address, value) == (0x4005B000, 1 << 30)
        self.watchdog_ms = 0
