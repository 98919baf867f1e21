"""Midge: an event broker that loses nothing it acknowledged, on boards with bad power."""

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, VERSION
from midge.errors import LimitError as LimitError
from midge.errors import MidgeError as MidgeError
from midge.errors import StoreError as StoreError
from midge.errors import StoreFull as StoreFull

if TYPE_CHECKING:
    from midge.broker import Broker as Broker

__version__ = VERSION
_LAYERS = (
    "midge.store.log",
    "midge.store.store",
    "midge.core.hooks",
    "midge.core.router",
    "midge.mqtt.server",
)


def __getattr__(name: str) -> object:
    # Broker is loaded on first use, so that importing one layer does not bring in those above it.
    if name == "Broker":
        # The lower layers come first, as a board has no stack for deeply nested imports.
        for layer in _LAYERS:
            __import__(layer)
        from midge.broker import Broker

        return Broker
    if ON_MICROPYTHON and not name.startswith("_"):  # It asks here before it looks for a module.
        return __import__("midge." + name, None, None, [name])
    raise AttributeError(name)
