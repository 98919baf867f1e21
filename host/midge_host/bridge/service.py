"""Runs a bridge with all its parts, as `midge bridge` does. `midge pull` needs only app.py."""

from midge_host.bridge import monitoring, tunnel
from midge_host.bridge.app import Bridge, log
from midge_host.common.errors import CommandError
from midge_host.settings.root import Settings


async def serve(settings: Settings) -> None:
    async with Bridge(settings) as bridge:
        await monitoring.install(bridge)
        await _open_secure_listeners(bridge)
        tunnel.install(bridge)
        if settings.zeromq:
            _open_zeromq(bridge)
        log.info("%s is ready: %s", settings.name, ", ".join(bridge.ready_notes))
        if not settings.upstreams:
            log.info("there is no upstream broker, so events wait here for one")
        await bridge.serve()


async def _open_secure_listeners(bridge: Bridge) -> None:
    """Open the TLS and WebSocket listeners. The core has opened the plain ones."""
    for listener in bridge.settings.listeners or ():
        if not listener.is_plain:
            from midge_host.bridge.secure import listen

            if not bridge.settings.users:  # The bridge's own admin user must not close it.
                listener = listener.model_copy(update={"anonymous": True})
            url = await bridge.on_stop.enter_async_context(listen(bridge.broker, listener))
            bridge.ready_notes.append(url)


def _open_zeromq(bridge: Bridge) -> None:
    try:
        import zmq.asyncio
    except ImportError:
        raise CommandError("[[zeromq]] needs pyzmq; install Midge with its zeromq extra") from None
    from midge_host.bridge.zeromq import Connector

    context = zmq.asyncio.Context()
    bridge.on_stop.callback(context.destroy, 0)
    for settings in bridge.settings.zeromq:
        bridge.spawn(Connector(bridge.broker, context, settings).run())
