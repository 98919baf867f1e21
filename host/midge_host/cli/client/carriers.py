"""The three ways to a node: TCP, a serial cable, and a tunnel through the bridge that has it.

Each ends in a connected socket, so that every command works over all of them.
"""

import functools
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

import cbor2
import click

from midge_host.cli.client.access import Access
from midge_host.cli.client.connection import Connection
from midge_host.common.errors import CommandError, Exit
from midge_host.settings import local_admin

LOCAL_PORTS = (1884, 1883)  # These are the defaults of `midge bridge` and `midge sim`.
_TUNNEL_BYTES = 1024
# A link cannot pause one of its channels, so only MQTT can make a board wait for a slow command.
_LINK_WINDOW = 16


@contextmanager
def connect(target: Access, client_id: str = "", manual_ack: bool = False) -> Iterator[Connection]:
    with ExitStack() as stack:
        if not (target.device or target.node):
            # A named session stays anonymous, so that a stock client can take it over later.
            yield _over_tcp(stack, target, not (target.user or client_id), client_id, manual_ack)
            return
        try:
            connection = _over_link(stack, target, client_id, manual_ack, False)
        except CommandError as error:
            if error.exit_code != Exit.DENIED or not (target.user and isinstance(error, _ByBoard)):
                raise
            # A board of the first release does not take its parent's word for who is asking.
            connection = _over_link(stack, target, client_id, manual_ack, True)
        yield connection


@contextmanager
def to_bridge(target: Access) -> Iterator[Connection]:
    """Connect to the bridge that --node goes through, with the login that it is given for that."""
    with ExitStack() as stack:
        yield _over_tcp(stack, target, as_owner=True)


class _ByBoard(CommandError):
    """The board has refused a connection that had no login, after the bridge had let it in."""


def _over_link(
    stack: ExitStack, target: Access, client_id: str, manual_ack: bool, must_log_in: bool
) -> Connection:
    name = target.device or target.node or ""
    near, far = map(stack.enter_context, socket.socketpair())
    connection = Connection(name, target.timeout, client_id, manual_ack)
    if target.node:
        # A password goes no further than it must: the bridge checks it, if it has users.
        must_log_in |= _tunnel(stack, target, name, far, connection)
    else:
        _reach_device(stack, target, name, far, connection)
    if must_log_in:
        _log_in(connection, target)
    try:
        connection.open(near, window=_LINK_WINDOW)
    except CommandError as error:
        raise (CommandError if must_log_in else _ByBoard)(error.message, error.exit_code) from None
    stack.callback(connection.close)
    return connection


def _password(user: str) -> str:
    return os.environ["MIDGE_PASSWORD"] if "MIDGE_PASSWORD" in os.environ else _ask_password(user)


@functools.cache
def _ask_password(user: str) -> str:
    if not sys.stdin.isatty():
        raise CommandError(f"put the password of {user} in MIDGE_PASSWORD", Exit.USAGE)
    return str(click.prompt(f"Password for {user}", hide_input=True, err=True))


def _log_in(connection: Connection, target: Access) -> None:
    if target.user:
        connection.mqtt.username_pw_set(target.user, _password(target.user))


def _over_tcp(
    stack: ExitStack, target: Access, as_owner: bool, client_id: str = "", manual_ack: bool = False
) -> Connection:
    """With as_owner, log in as the local admin of a node that has one."""
    host, secure = target.host or "127.0.0.1", target.tls or target.ca_file
    usual = (8883,) if secure else (1883,) if target.host else LOCAL_PORTS
    ports = (target.port,) if target.port else usual
    for port in ports:
        connection = Connection(f"{host}:{port}", target.timeout, client_id, manual_ack)
        _log_in(connection, target)
        try:
            if secure:
                connection.mqtt.tls_set(str(target.ca_file) if target.ca_file else None)
            opened = stack.enter_context(socket.create_connection((host, port), target.timeout))
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # By address, as "localhost" may have led to somebody else's listener on ::1.
            if as_owner and (password := local_admin.password_for(opened.getpeername()[0], port)):
                connection.mqtt.username_pw_set(local_admin.USER, password)
            connection.open(opened, host)
        except ConnectionRefusedError:
            continue
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CommandError(f"cannot reach {host}:{port}: {cause}", Exit.UNREACHABLE) from None
        stack.callback(connection.close)
        return connection
    place = f"{host}:{' or '.join(map(str, ports))}"
    remedy = "start `midge sim` or `midge bridge`, or give --host, --port or --device"
    raise CommandError(f"nothing listens on {place}; {remedy}", Exit.UNREACHABLE)


def _reach_device(
    stack: ExitStack, target: Access, device: str, far: socket.socket, inner: Connection
) -> None:
    from midge_host.cli.client.cable import PortBusy, attach

    try:
        stack.enter_context(attach(device, target.baud, target.timeout, far))
    except PortBusy as busy:
        path = device if "://" in device else os.path.abspath(device)
        try:
            _tunnel(stack, target, path, far, inner)
        except CommandError as error:
            if error.exit_code == Exit.DENIED:
                raise
            remedy = "if that is a bridge, add its --port; `midge doctor` names the program"
            raise PortBusy(f"{busy.message}; {remedy}", Exit.UNREACHABLE) from None


def _tunnel(
    stack: ExitStack, target: Access, board: str, far: socket.socket, inner: Connection
) -> bool:
    """Join a socket to a board's client channel. Return whether the board must check --user."""
    bridge = _over_tcp(stack, target, as_owner=True)  # --user may be known only to the board
    try:
        trusted = bridge.admin("tunnel/open", to=board)["trusted"]
    except CommandError as error:
        is_away = " is away" in error.message
        raise CommandError(
            error.message, Exit.UNREACHABLE if is_away else error.exit_code
        ) from None
    outer = cast(socket.socket, bridge.mqtt.socket())

    def relay() -> None:
        with suppress(CommandError, OSError), far:
            while True:
                ready = select.select([far, outer], [], [], 1)[0]
                if far in ready:
                    if not (data := far.recv(_TUNNEL_BYTES)):
                        return
                    bridge.publish("$admin/tunnel/send", cbor2.dumps({"data": data}))
                bridge.wait(lambda: False, 0)
                while bridge.replies:
                    reply = cbor2.loads(bridge.replies.popleft().payload)
                    if "error" in reply:
                        inner.cause = reply["error"]
                        return
                    far.sendall(reply["result"] or b"")

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    stack.callback(thread.join, 2)  # The last packets are still on their way.
    return not trusted and bridge.mqtt.username == local_admin.USER
