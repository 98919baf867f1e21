"""The socket module of an ESP32, with the limits of its stock firmware. A Pico W is emulated."""

import errno

ENFILE = 23
POLLIN, POLLOUT, POLLNVAL = 1, 4, 32
_MSS = 1440
_SEND_BYTES = 4 * _MSS
_RECEIVE_PACKETS = 6
_SOCKETS = 10
_CONNECTIONS = 12
_SYSTEM_HEAP_BYTES = 47_000  # free in an emulator, with every client connected
_RECEIVE_BUFFER_BYTES = 1700
_PSRAM = 1 << 10


class Peer:
    """The far end of a connection. While `stalled` it acknowledges nothing."""

    def __init__(self, stack):
        self.stack = stack
        self.stalled = self.accepted = self.closed = False
        self.received = b""
        self.outgoing = []  # packets that the board has had no buffer for yet

    def send(self, data):
        self.outgoing += [data[at : at + _MSS] for at in range(0, len(data), _MSS)]


class Socket:
    def __init__(self, stack, peer=None):
        self.stack = stack
        self.peer = peer
        self.backlog = None  # a list, once listening
        self.packets = []  # received and not yet read
        self.unacknowledged = b""
        self.blocking = True
        stack.sockets.append(self)

    def setblocking(self, blocking):
        self.blocking = blocking

    def setsockopt(self, level, option, value):
        assert option in (self.stack.SO_REUSEADDR, self.stack.TCP_NODELAY), "would print a warning"

    def bind(self, address):
        assert isinstance(address, tuple)

    def listen(self, backlog):
        self.backlog = []

    def accept(self):
        peer = self.backlog.pop(0)
        if self.stack.is_out_of_sockets():
            peer.closed = True
            raise OSError(ENFILE)
        peer.accepted = True
        return Socket(self.stack, peer), ("192.0.2.2", 50000)

    def events(self):
        if self not in self.stack.sockets:
            return POLLNVAL * bool(self.peer)
        writable = len(self.unacknowledged) < _SEND_BYTES
        return bool(self.backlog or self.packets) * POLLIN | writable * POLLOUT

    def _check_usable(self):
        assert not self.blocking
        if self not in self.stack.sockets:
            raise OSError(errno.EBADF)

    def readinto(self, buffer):
        self._check_usable()
        count = 0
        while self.packets and count < len(buffer):
            packet = self.packets.pop(0)
            taken = packet[: len(buffer) - count]
            buffer[count : count + len(taken)] = taken
            count += len(taken)
            if len(taken) < len(packet):
                self.packets.insert(0, packet[len(taken) :])
        return count or None

    def write(self, buffer, count):
        self._check_usable()
        count = min(count, _SEND_BYTES - len(self.unacknowledged))
        self.unacknowledged += bytes(buffer[:count])
        return count or None

    def close(self):
        if self not in self.stack.sockets:
            return
        self.stack.sockets.remove(self)
        if self.peer:
            self.peer.closed = True
            if not self.peer.stalled:
                self.peer.received += self.unacknowledged


class Stack:
    AF_INET, SOCK_STREAM, SOCK_DGRAM, SOL_SOCKET, SO_REUSEADDR, TCP_NODELAY = 2, 1, 2, 1, 4, 1

    def __init__(self):
        self.sockets = []

    def getaddrinfo(self, host, port, family=0, kind=0):
        return [(self.AF_INET, self.SOCK_STREAM, 0, "", (host, port))]

    def socket(self, family=2, kind=1):
        if self.is_out_of_sockets():
            raise OSError(ENFILE)
        return Socket(self)

    def is_out_of_sockets(self):
        return len(self.sockets) >= _SOCKETS

    def connect(self):
        """Return a new Peer, which is never accepted if its SYN goes unanswered."""
        peer = Peer(self)
        for listener in [each for each in self.sockets if each.backlog is not None]:
            connections = sum(bool(each.peer) for each in self.sockets) + len(listener.backlog)
            if connections < _CONNECTIONS:
                listener.backlog.append(peer)
        return peer

    def free_bytes(self):
        return _SYSTEM_HEAP_BYTES - sum(len(each.unacknowledged) for each in self.sockets)

    def idf_heap_info(self, kind):
        """With no largest block, so that the Python heap has no room to grow."""
        return [] if kind & _PSRAM else [(0, self.free_bytes(), 0, 0)]

    def exchange(self):
        """Let the network carry what it can, both ways."""
        if self.free_bytes() < _RECEIVE_BUFFER_BYTES:
            return  # Not even an acknowledgement can arrive.
        for each in self.sockets:
            peer = each.peer
            if peer and not peer.stalled:
                peer.received += each.unacknowledged
                each.unacknowledged = b""
                while peer.outgoing and len(each.packets) < _RECEIVE_PACKETS:
                    each.packets.append(peer.outgoing.pop(0))
