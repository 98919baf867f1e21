"""Midge: an event broker that loses nothing it acknowledged, on boards with bad power."""

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING
from midge.errors import LimitError as LimitError
from midge.errors import MidgeError as MidgeError
from midge.errors import StoreError as StoreError
from midge.errors import StoreFull as StoreFull

if TYPE_CHECKING:
    from midge.broker import Broker as Broker

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Loaded on first use, so that importing one layer does not bring in those above it.
    if name == "Broker":
        __import__("midge.store.store")  # first, as a board has no stack for deeply nested imports
        from midge.broker import Broker

        return Broker
    if ON_MICROPYTHON and not name.startswith("_"):  # it asks here before it looks for a module
        return __import__("midge." + name, None, None, [name])
    raise AttributeError(name)
