"""Joins one ZeroMQ socket to topics or a queue, through the same API that an application uses.

ZeroMQ has no acknowledgements, so Midge's promises start when a message has been
taken from the socket, and end when one has been handed to it.
"""

import asyncio
import itertools
from copy import copy
from functools import partial

import zmq
import zmq.asyncio

from midge import Broker, MidgeError
from midge.features.messaging.application import Delivery
from midge.local import Publication
from midge_host.common.errors import CommandError
from midge_host.settings.messaging import ZeroMQ

# DEALER and ROUTER speak to REP and REQ, and allow many requests at a time.
_SOCKETS = {
    "pub": zmq.PUB,
    "sub": zmq.SUB,
    "push": zmq.PUSH,
    "pull": zmq.PULL,
    "req": zmq.DEALER,
    "rep": zmq.ROUTER,
}
_UNANSWERED_MAX = 1024
_UNREAD_MAX = 16  # This is for each peer. ZeroMQ would keep 1,000 messages of any size.
_RETRY_SECONDS = 0.1


class Connector:
    def __init__(self, broker: Broker, context: zmq.asyncio.Context, settings: ZeroMQ) -> None:
        self._broker, self._settings = broker, settings
        self._filters, self._topic = settings.filters or [], settings.topic or ""
        self._count = broker.node.monitor.count
        self._socket = socket = context.socket(_SOCKETS[settings.type])
        socket.maxmsgsize = broker.node.limits.packet_bytes
        socket.immediate = 1  # Nothing piles up in RAM for an absent peer.
        socket.rcvhwm = _UNREAD_MAX
        if settings.type == "push":
            socket.sndhwm = 1  # Messages are safer in the queue than in the socket.
        try:
            socket.bind(settings.bind) if settings.bind else socket.connect(settings.connect or "")
        except zmq.ZMQError as error:
            where = settings.bind or settings.connect
            raise CommandError(f"cannot open ZeroMQ socket {where}: {error}") from None

    async def run(self) -> None:
        await getattr(self, "_" + self._settings.type)()

    async def _pub(self) -> None:
        def send(message: Publication) -> None:
            self._send([message.topic.encode(), message.payload])

        self._broker.subscribe(self._filters, send, retained=False)

    async def _sub(self) -> None:
        self._socket.subscribe(b"")
        while True:
            frames = await self._receive()
            try:
                name, payload = frames[0].split(b" ", 1) if len(frames) == 1 else frames
                topic = f"{self._settings.prefix}{name.decode()}"
                if topic.startswith("$") and not self._settings.prefix:
                    raise ValueError
                self._broker.publish(topic, payload, qos=0)
            except ValueError, MidgeError:
                self._count("dropped/zeromq_malformed")

    async def _push(self) -> None:
        waiting: asyncio.Queue[Delivery] = asyncio.Queue()  # The queue's window bounds it.
        source = f"$queue/{self._settings.queue}"
        self._broker.messaging.subscribe(source, waiting.put_nowait, auto_ack=False)
        while True:
            delivery = await waiting.get()
            await self._socket.send(delivery.payload)
            delivery.ack()

    async def _pull(self) -> None:
        while True:
            payload = b"".join(await self._receive())
            while not self._store(payload):  # Meanwhile the peers' PUSH sockets fill up and block.
                await asyncio.sleep(_RETRY_SECONDS)

    def _store(self, payload: bytes) -> bool:
        try:
            self._broker.publish(self._topic, payload, qos=2)  # QoS 2 is all or nothing.
        except ValueError:
            self._count("dropped/zeromq_malformed")
        except MidgeError:
            return False
        return True

    async def _req(self) -> None:
        unanswered: dict[bytes, Publication] = {}
        numbers = itertools.count()

        def ask(request: Publication) -> None:
            label = b"%d" % next(numbers)
            unanswered[label] = kept = copy(request)
            kept.payload = b""  # A reply needs only the properties.
            if len(unanswered) > _UNANSWERED_MAX:
                del unanswered[next(iter(unanswered))]
            self._send([label, b"", request.payload])

        self._broker.subscribe(self._filters, ask, retained=False)
        while True:
            label, *body = await self._receive()
            try:
                self._broker.messaging.reply(unanswered.pop(label), b"".join(body))
            except KeyError, ValueError, MidgeError:
                self._count("dropped/zeromq_reply")

    async def _rep(self) -> None:
        while True:
            frames = await self._receive()
            if b"" not in frames:
                self._count("dropped/zeromq_malformed")
                continue
            body_at = frames.index(b"") + 1
            envelope, payload = frames[:body_at], b"".join(frames[body_at:])
            answer = partial(self._answer, envelope)
            try:
                self._broker.messaging.request(self._topic, payload, answer, self._settings.timeout)
            except (ValueError, MidgeError) as error:
                self._send([*envelope, b"error", str(error).encode()])

    def _answer(self, envelope: list[bytes], reply: Publication | None) -> None:
        silence = b"no reply in %g s" % self._settings.timeout
        self._send(envelope + ([reply.payload] if reply else [b"error", silence]))

    async def _receive(self) -> list[bytes]:
        await asyncio.sleep(0)  # A receive that need not wait would not let the broker run.
        return await self._socket.recv_multipart()

    def _send(self, frames: list[bytes]) -> None:
        # Without waiting, the future is done at once.
        sent = asyncio.ensure_future(self._socket.send_multipart(frames, zmq.DONTWAIT))
        if sent.exception():
            self._count("dropped/zeromq_no_peer")
