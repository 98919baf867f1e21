"""Starts the [[zeromq]] sockets, if there are any."""

from typing import TYPE_CHECKING

from midge_host.common.errors import CommandError

if TYPE_CHECKING:
    from midge_host.bridge.app import Bridge


async def install(bridge: "Bridge") -> None:
    if not bridge.settings.zeromq:
        return
    try:
        import zmq.asyncio
    except ImportError:
        raise CommandError("[[zeromq]] needs pyzmq; run: pip install pyzmq") from None
    from midge_host.bridge.zeromq import Connector

    context = zmq.asyncio.Context()
    bridge.on_stop.callback(context.destroy, 0)
    for settings in bridge.settings.zeromq:
        bridge.spawn(Connector(bridge.broker, context, settings).run())
