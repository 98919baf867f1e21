"""Ordered, flow-controlled byte channels over a carrier of whole frames.

The carrier may lose, damage, repeat and reorder frames. While the link is up,
each channel's bytes arrive once and in order. When either end restarts or
falls silent, every channel is closed, so a gap is never hidden.

Frames leave only from tick(), so one turn's writes and acknowledgements share them.
Its functions are small, as a larger one costs a board a search of its heap at each call.
"""

import os
from binascii import crc32
from struct import pack, unpack_from

from midge.compat import TYPE_CHECKING, Buffer, Callable, const, ticks_diff

if TYPE_CHECKING:
    from typing import Protocol, TypeAlias

    from midge.limits import Limits

    Attach: TypeAlias = Callable[["Link"], None]  # A carrier hands each of its links to one.

    class Sink(Protocol):
        """The user of a channel, such as an MQTT connection."""

        def feed(self, data: bytes) -> None: ...
        def writable(self) -> None: ...
        def close(self) -> None: ...


# A frame starts with one of these, or with the number of the channel whose bytes it carries.
_HELLO = const(0xF0)  # A hello asks for an answer, and a welcome does not.
_WELCOME = const(0xF1)
_ACK = const(0xF2)
FIRST_CLIENT = const(0x22)  # Channel 0x21 is for the peers themselves.
_LAST_CLIENT = const(0x5F)
FIRST_RELAY = const(0x60)  # From here on, channels are for nodes further down.

_GREETING = const("<BIIHB")  # Kind, sender's nonce, receiver's nonce, frame size, window.
_GREETING_BYTES = const(12)
_HEADER = const("<BHHH")  # Kind, sequence number, next one expected, bit map of early frames.
_HEADER_BYTES = const(7)
_CRC_BYTES = const(4)
_INTACT = const(0x2144DF1C)  # This is the CRC of any bytes that end with their own CRC.
_SEQUENCE = const(0xFFFF)
_NONCE = const(0x7FFFFFF)  # This keeps a checksum's seed a small integer on a board.

FRAME_BYTES = const(1024)  # A datagram then stays inside any MTU.
_SHORT_FRAME_BYTES = const(320)

_PROBE_MS = const(500)  # A hello follows this long a silence.
_RESEND_MS = const(1500)  # Backing off delays a resend by at most this.
_DEAD_MS = const(6000)
_FUTILE_RESENDS = const(24)  # The link starts again after this many resends in a row.

# A queued frame is a list with these indexes. ORDER counts transmissions, or is one of two states.
_NUMBER = const(0)
_DATA = const(1)
_ORDER = const(2)
_SENT_AT = const(3)  # It is None after a resend, as the round trip is then ambiguous.
_WAITING = const(0)  # The frame has not been sent yet, or was lost.
_ARRIVED = const(-1)


def frame_bytes_for(limits: "Limits") -> int:
    """A node with small buffers has a small heap, which soon has no gaps for long frames."""
    is_small = limits.send_bytes < 512 or limits.buffer_bytes < 2048
    return _SHORT_FRAME_BYTES if is_small else FRAME_BYTES


class Channel:
    """One stream of a link, with a socket's write() and close()."""

    def __init__(self, link: "Link", number: int, sink: "Sink | None") -> None:
        self.link = link
        self.number = number
        self.sink = sink  # It is None once this end has closed the channel.

    def write(self, buffer: Buffer, count: int) -> int:
        """Take what fits. After a short count, sink.writable() says when there is room."""
        if self.sink is None:
            return count
        return self.link.enqueue(self, memoryview(buffer)[:count])

    def close(self) -> None:
        """Close after what was written. The number is free once the far end has closed too."""
        if self.sink:
            self.link.queue.append([self.number, b"", _WAITING, 0])
            self.sink = None


class Link:
    """One end of a link, which takes at most `frames` frames of `frame_bytes` at a time."""

    name: bytes | None = None  # The far end has this name, if the carrier has proved it.
    trusted = False  # A cable is trusted, as it offers the REPL anyway.
    slack_ms = 5  # A resend waits this much longer than the measured round trip.
    on_up: "Callable[[Link], None] | None" = None
    on_channel: "Callable[[Channel], Sink | None] | None" = None  # The far end opened it.
    # A board's carriers call deliver() themselves, from where the stack has more room.
    delivers_at_once = True
    must_reset = False  # A channel may have missed bytes, or a reset was cut short.
    frames_sent = frames_resent = frames_damaged = resets = 0

    def __init__(self, send: Callable[[bytes], None], frame_bytes: int, frames: int) -> None:
        self._send = send
        self._offer = (frame_bytes, frames)
        self._nonce = int.from_bytes(os.urandom(3), "big") << 2 | 1
        self._channels: dict[int, Channel] = {}
        self.probed_at: int | None = None
        self.up = False
        self._now = 0  # The last frame came at this time.
        self.reset()

    def reset(self) -> None:
        """Go down, closing every channel. The handshake starts again by itself."""
        self.resets += self.up
        self.up, self.must_reset = False, True
        self._nonce = self._nonce % _NONCE + 1
        self._theirs = 0
        for channel in self._channels.values():
            self._hang_up(channel)
        self._channels = {}
        self.queue: list[list] = []  # type: ignore[type-arg]
        self._blocked: list[Channel] = []
        self.received: dict[int, bytes] = {}  # These frames await delivery, by sequence number.
        self._first = self._expected = 0  # These number queue[0], and the next frame to deliver.
        self._order = self._timeouts = self._futile = self._waiting_since = 0
        self._newest_sent_at: int | None = None
        self._ack_due = False
        self.round_trip_ms = self._jitter_ms = 0
        self.must_reset = False

    def open(self, sink: "Sink | None", number: int = 0) -> Channel | None:
        """Open a channel, by default a client's. Only the parent end opens channels."""
        for free in (number,) if number else range(FIRST_CLIENT, _LAST_CLIENT + 1):
            if self.up and free not in self._channels:
                channel = self._channels[free] = Channel(self, free, sink)
                return channel
        return None

    def is_stalled(self) -> bool:
        """Tell whether a frame is overdue, which is the first sign of a pulled cable."""
        return self._timeouts > 1 and bool(self.queue)

    def enqueue(self, channel: Channel, data: memoryview) -> int:
        taken = self._top_up(channel.number, data) if self.queue else 0
        while taken < len(data):
            if len(self.queue) > self._frames and self._is_window_full():
                if channel not in self._blocked:
                    self._blocked.append(channel)
                break
            piece = b"" + data[taken : taken + self._frame_bytes]
            self.queue.append([channel.number, piece, _WAITING, 0])
            taken += len(piece)
        return taken

    def _top_up(self, number: int, data: memoryview) -> int:
        """Add what fits to the last frame, if that is the same channel's and was never sent."""
        last = self.queue[-1]
        is_unsent = last[_ORDER] == _WAITING and last[_SENT_AT] is not None
        if not (is_unsent and last[_NUMBER] == number and last[_DATA]):
            return 0
        data = data[: self._frame_bytes - len(last[_DATA])]
        last[_DATA] += data
        return len(data)

    def _is_window_full(self) -> bool:
        """Only frames that wait for a lost one may take the queue past one window."""
        unconfirmed = self._count_after(_ARRIVED)
        return unconfirmed > self._frames or len(self.queue) >= 2 * self._frames

    def receive(self, frame: bytes, now: int) -> None:
        """Take one frame from the carrier."""
        self._now = now
        if not self.must_reset:
            self._take(frame)

    def _take(self, frame: bytes) -> None:
        try:
            self._check(frame)
        except MemoryError:  # Starting again loses nothing that was acknowledged.
            self.must_reset = True

    def _check(self, frame: bytes) -> None:
        size = len(frame) - _CRC_BYTES
        greeting = size == _GREETING_BYTES and _HELLO <= frame[0] <= _WELCOME
        # Seeding the checksum with both nonces rejects echoes and frames of an earlier session.
        seed = 0 if greeting else self._theirs + 2 * self._nonce
        if size < _HEADER_BYTES or crc32(frame, seed) != _INTACT:
            self.frames_damaged += self.up
        elif greeting:
            self._greeted(frame, self._now)
        elif self.up:
            self._heard_at = self._now
            self._read_header(frame)
            if self.delivers_at_once:
                self.deliver()

    def _read_header(self, frame: bytes) -> None:
        kind, sequence, expected, early = unpack_from(_HEADER, frame)
        if expected != self._first or early:
            self._confirm(expected, early)
        if kind != _ACK:
            self._ack_due = True
            if (sequence - self._expected) & _SEQUENCE < 2 * self._frames:
                self.received[sequence] = frame

    def tick(self, now: int) -> int:
        """Send what is due, and return the milliseconds until more could be."""
        wait = _PROBE_MS - ticks_diff(now, self._heard_at) if self.up else 0
        if wait > 0 and not self.must_reset:
            self.probed_at = None  # An old time would outlive the range of ticks.
        else:
            wait = self._probe(now, _PROBE_MS - wait)
        return min(wait, self._flush(now)) if self.queue or self._ack_due else wait

    def _probe(self, now: int, silence: int) -> int:
        if silence >= _DEAD_MS or self.must_reset:
            self.reset()
        if self.probed_at is None or ticks_diff(now, self.probed_at) >= _PROBE_MS:
            self.probed_at = now
            self._greet(_HELLO, self._theirs)
        return _PROBE_MS - ticks_diff(now, self.probed_at)

    def _flush(self, now: int) -> int:
        try:
            return self._send_due(now)
        except MemoryError:  # A frame that cannot be built is one more lost frame.
            return self.slack_ms

    def _send_due(self, now: int) -> int:
        wait = self._transmit(now) if self.queue else _PROBE_MS
        if self._ack_due:
            self._emit(self._header(_ACK, 0))
        return wait

    def _greet(self, kind: int, theirs: int) -> None:
        frame = pack(_GREETING, kind, self._nonce, theirs, *self._offer)
        try:
            self._send(frame + _checksum(frame, 0))
        except MemoryError:
            pass  # The next probe asks again.

    def _greeted(self, frame: bytes, now: int) -> None:
        kind, theirs, mine, frame_bytes, frames = unpack_from(_GREETING, frame)
        if theirs == self._nonce or theirs > _NONCE or not (frame_bytes and frames):
            return  # It is an echo of our own hello, or nonsense.
        if self.up and theirs != self._theirs:
            if mine and mine != self._nonce:
                return  # The greeting was delayed from an earlier session.
            self.reset()
        rising = mine == self._nonce and not self.up
        if rising:
            self.up = True
            self._theirs = theirs
            self._frame_bytes = min(frame_bytes, self._offer[0])
            self._frames = min(frames, self._offer[1])
        self._heard_at = now
        if kind == _HELLO:
            self._greet(_WELCOME if self.up else _HELLO, theirs)
        if rising and self.on_up:
            self.on_up(self)

    def deliver(self) -> None:
        """Hand the frames that have arrived in order to their channels."""
        try:
            while self._expected in self.received and not self.must_reset:
                data = self.received.pop(self._expected)
                self._expected = (self._expected + 1) & _SEQUENCE
                number, data = data[0], data[_HEADER_BYTES:-_CRC_BYTES]
                sink = self._sink_for(number, data)
                if sink is not None:
                    sink.feed(data)
                if len(self.queue) > 4 * _LAST_CLIENT:
                    self.reset()  # The far end keeps opening channels, and confirms no close.
        except MemoryError:
            self.must_reset = True

    def _sink_for(self, number: int, data: bytes) -> "Sink | None":
        """Open a channel with its first frame, and close it with an empty one."""
        channel = self._channels.get(number)
        if channel is None:
            channel = self._channels[number] = Channel(self, number, None)
            if data and self.on_channel and len(self._channels) <= _LAST_CLIENT:
                channel.sink = self.on_channel(channel)
            if not channel.sink:
                self.queue.append([number, b"", _WAITING, 0])
        if data:
            return channel.sink
        self._hang_up(channel)
        del self._channels[number]
        return None

    def _hang_up(self, channel: Channel) -> None:
        if channel.sink:
            channel.sink.close()
        channel.close()

    def _confirm(self, expected: int, early: int) -> None:
        delivered = (expected - self._first) & _SEQUENCE
        if delivered > len(self.queue):
            return  # A later acknowledgement has overtaken this one.
        newest = self._mark_arrived((early << 1 << delivered) | ((1 << delivered) - 1))
        del self.queue[:delivered]
        self._first = expected
        if newest:
            self._note_progress(newest)
        if self._blocked and (newest or delivered):
            self._unblock()

    def _mark_arrived(self, bits: int) -> int:
        """Return the order of the last transmission that has arrived just now, or 0."""
        newest = 0
        for frame in self.queue:
            if bits & 1:
                if frame[_ORDER] > newest:
                    newest, self._newest_sent_at = frame[_ORDER], frame[_SENT_AT]
                frame[_ORDER] = _ARRIVED
            bits >>= 1
        return newest

    def _note_progress(self, newest: int) -> None:
        self._waiting_since, self._futile = self._heard_at, 0
        if self._newest_sent_at is not None:
            self._timeouts = 0
            self._measure(ticks_diff(self._heard_at, self._newest_sent_at))
        for frame in self.queue:
            if _WAITING < frame[_ORDER] < newest:  # An overtaken frame is presumed lost.
                frame[_ORDER], frame[_SENT_AT] = _WAITING, None

    def _unblock(self) -> None:
        blocked, self._blocked = self._blocked, []
        for channel in blocked:
            if channel.sink is not None:
                channel.sink.writable()
        self._blocked.reverse()  # The channel that was served first goes last next time.

    def _measure(self, sample: int) -> None:
        """Smooth the round trip as TCP does (RFC 6298), in whole milliseconds."""
        error = sample - (self.round_trip_ms or sample)
        self._jitter_ms = (3 * self._jitter_ms + abs(error)) >> 2
        self.round_trip_ms = max(1, sample - error * 3 // 4)

    def _transmit(self, now: int) -> int:
        """Send what the window allows, and return the time until a resend is due."""
        patience = (self.round_trip_ms or _PROBE_MS) + 4 * self._jitter_ms + self.slack_ms
        if self._timeouts > 1:
            patience = max(patience, min(patience << (self._timeouts >> 1), _RESEND_MS))
        flying = self._count_after(_WAITING)
        if not flying:
            self._waiting_since = now
            self._order &= _NONCE
        elif ticks_diff(now, self._waiting_since) >= patience:
            self._presume_lost(now)
            flying -= 1
        if flying < len(self.queue):
            self._send_waiting(self._frames - flying, now)
        return patience - ticks_diff(now, self._waiting_since)

    def _count_after(self, state: int) -> int:
        """Given _WAITING, count the frames in flight. Given _ARRIVED, also those that wait."""
        count = 0
        for frame in self.queue:
            count += frame[_ORDER] > state
        return count

    def _presume_lost(self, now: int) -> None:
        """Have one frame sent again. Its acknowledgement shows which others were lost."""
        self._waiting_since = now
        self._timeouts = min(self._timeouts + 1, 16)
        # An end whose heap has no gap for a frame may have one for a hello. A reset frees it.
        self._futile += 1
        self.must_reset |= self._futile >= _FUTILE_RESENDS
        frame = next(frame for frame in self.queue if frame[_ORDER] > _WAITING)
        frame[_ORDER], frame[_SENT_AT] = _WAITING, None

    def _send_waiting(self, room: int, now: int) -> None:
        index = 0
        while room and index < len(self.queue) and index < 2 * self._frames:
            frame = self.queue[index]
            if frame[_ORDER] == _WAITING:
                room -= 1
                self._order = frame[_ORDER] = self._order + 1
                self.frames_sent += 1
                if frame[_SENT_AT] is None:
                    self.frames_resent += 1
                else:
                    frame[_SENT_AT] = now
                header = self._header(frame[_NUMBER], self._first + index)
                self._emit(header + frame[_DATA])
            index += 1

    def _header(self, kind: int, sequence: int) -> bytes:
        early = self._early_bits() if self.received else 0
        return pack(_HEADER, kind, sequence & _SEQUENCE, self._expected, early)

    def _early_bits(self) -> int:
        early = 0
        for number in self.received:
            early |= 1 << ((number - self._expected - 1) & _SEQUENCE)
        return early

    def _emit(self, frame: bytes) -> None:
        self._ack_due = False
        self._send(frame + _checksum(frame, self._nonce + 2 * self._theirs))


def _checksum(data: Buffer, seed: int) -> bytes:
    return pack("<I", crc32(data, seed))
