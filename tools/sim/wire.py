"""Links joined by modelled carriers, on a simulated clock. It runs on MicroPython too."""

import heapq

from midge.compat import TYPE_CHECKING
from midge.link.caller import Caller
from midge.link.serial import SerialLink
from midge.link.switchboard import Switchboard

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from midge.compat import Buffer
    from midge.link.link import Channel, Link

KEY = "a key for simulated links"


class Dice:
    """xorshift32, so that a seed means the same on every interpreter."""

    def __init__(self, seed: int) -> None:
        self._state = (seed * 2654435761 + 1) & 0xFFFFFFFF or 1

    def below(self, count: int) -> int:
        state = self._state
        state ^= (state << 13) & 0xFFFFFFFF
        state ^= state >> 17
        self._state = state = state ^ (state << 5) & 0xFFFFFFFF
        return (state >> 4) % count

    def chance(self, probability: float) -> bool:
        return bool(probability) and self.below(1000000) < probability * 1000000

    def data(self, count: int) -> bytes:
        return bytes(self.below(256) for _ in range(count))


class Timeline:
    def __init__(self) -> None:
        self.now = 0
        self._events: list[tuple[int, int, Callable[[], object]]] = []
        self._order = 0

    def at(self, time: int, action: "Callable[[], object]") -> None:
        self._order += 1
        heapq.heappush(self._events, (time, self._order, action))

    def run(self, ms: int, until: "Callable[[], object]" = bool) -> bool:
        """Advance by ms, or until the condition holds. Return whether it does."""
        end = self.now + ms
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, action = heapq.heappop(self._events)
            action()
        return True


class Alarm:
    """Calls tick() when it said to, or sooner when woken."""

    def __init__(self, timeline: Timeline, tick: "Callable[[int], int]") -> None:
        self._timeline = timeline
        self._tick = tick
        self._due: int | None = None
        self.wake()

    def wake(self, after: int = 0) -> None:
        due = self._timeline.now + after
        if self._due is None or due < self._due:
            self._due = due
            self._timeline.at(due, self._ring)

    def _ring(self) -> None:
        if self._due == self._timeline.now:
            self._due = None
            self.wake(max(1, self._tick(self._timeline.now)))


class Weather:
    """What a carrier does to each frame. `baud` of 0 sends in no time."""

    def __init__(
        self,
        loss: float = 0,
        damage: float = 0,
        repeat: float = 0,
        delay_ms: int = 1,
        jitter_ms: int = 0,
        baud: int = 0,
    ) -> None:
        self.loss, self.damage, self.repeat = loss, damage, repeat
        self.delay_ms, self.jitter_ms, self.baud = delay_ms, jitter_ms, baud
        self.cut = False


class Wire:
    """One direction of a carrier."""

    def __init__(
        self, timeline: Timeline, dice: Dice, weather: Weather, arrive: "Callable[[bytes], None]"
    ) -> None:
        self._timeline, self._dice, self._weather, self._arrive = timeline, dice, weather, arrive
        self._busy_until = 0.0
        self.bytes_sent = 0

    def send(self, data: "Buffer") -> None:
        dice, weather, data = self._dice, self._weather, bytes(data)
        self.bytes_sent += len(data)
        self._busy_until = max(self._busy_until, self._timeline.now)
        if weather.baud:
            self._busy_until += len(data) * 10000 / weather.baud
        if weather.cut or dice.chance(weather.loss):
            return
        if dice.chance(weather.damage):
            at = dice.below(len(data))
            data = data[:at] + dice.data(dice.below(3)) + data[at + 1 :]
        for _ in range(1 + dice.chance(weather.repeat)):
            delay = weather.delay_ms + dice.below(weather.jitter_ms + 1)
            self._timeline.at(int(self._busy_until) + delay, lambda: self._arrive(data))


class End:
    """One end of a Cable. plug() gives it a new link, as a restart does."""

    link: "Link"
    wire: Wire

    def __init__(self, timeline: Timeline, udp: bool, calls: bool) -> None:
        self._timeline, self._udp, self._calls = timeline, udp, calls
        self.feed: Callable[[bytes, int], object] | None = None
        self.wake: Callable[[], None] = lambda: None

    def plug(self, child: bytes) -> "Link":
        send = self.wire.send
        if not self._udp:
            self.link = serial = SerialLink(send)
            self.feed = serial.feed
        elif self._calls:
            self.link = caller = Caller(child, KEY, send, 8)
            self.feed = caller.feed
        else:
            links: list[Link] = []
            keys = {child.decode(): KEY}
            board = Switchboard(keys, lambda data, _: send(data), links.append, lambda *_: None)
            self.link = links[0]
            self.feed = lambda data, now: board.receive(data, "child", now)
        return self.link

    def arrive(self, data: bytes) -> None:
        if self.feed:
            self.feed(data, self._timeline.now)
            self.wake()


class Cable:
    def __init__(self, timeline: Timeline, dice: Dice, weather: Weather, udp: bool) -> None:
        self.weather = weather
        self.parent, self.child = End(timeline, udp, False), End(timeline, udp, True)
        self.parent.wire = Wire(timeline, dice, weather, self.child.arrive)
        self.child.wire = Wire(timeline, dice, weather, self.parent.arrive)


class Talker:
    """A channel's sink that sends `script` and keeps what it hears."""

    channel: "Channel | None" = None

    def __init__(self, script: bytes = b"") -> None:
        self.script = memoryview(script)
        self.heard = bytearray()
        self.closed = False

    def feed(self, data: bytes) -> None:
        self.heard += data

    def writable(self) -> None:
        assert self.channel
        self.script = self.script[self.channel.write(self.script, len(self.script)) :]

    def close(self) -> None:
        self.closed = True


class Pair(Cable):
    """A cable with a bare link at each end."""

    def __init__(self, weather: Weather, udp: bool, seed: int = 0) -> None:
        self.timeline = Timeline()
        super().__init__(self.timeline, Dice(seed), weather, udp)
        for end in self.parent, self.child:
            end.plug(b"child")
            self._drive(end)

    def _drive(self, end: End) -> None:
        end.wake = Alarm(self.timeline, lambda now: end.link.tick(now)).wake

    def come_up(self, ms: int = 60000) -> bool:
        return self.timeline.run(ms, lambda: self.parent.link.up and self.child.link.up)

    def talk(self, scripts: "Sequence[tuple[bytes, bytes]]") -> "list[tuple[Talker, Talker]]":
        """Open a channel for each (down, up). Return the (parent's, child's) sinks."""
        talkers = [(Talker(down), Talker(up)) for down, up in scripts]
        answering: dict[int, Talker] = {}

        def answer(channel: "Channel") -> Talker:
            talker = answering[channel.number]
            talker.channel = channel
            self.timeline.at(self.timeline.now, talker.writable)
            return talker

        self.child.link.on_channel = answer
        for caller, callee in talkers:
            caller.channel = self.parent.link.open(caller)
            assert caller.channel
            answering[caller.channel.number] = callee
            caller.writable()
        self.parent.wake()
        return talkers
