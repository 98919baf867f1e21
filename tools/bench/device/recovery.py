"""Starts a broker as main.py does. Prints the milliseconds spent loading code, and then opening."""

from midge.compat import ticks_diff, ticks_ms
from midge.launch import load_settings, open_broker

_STORE = ("blockmap", "inplace", "mount", "recovery")
_OTHERS = ("broker", "assemble", "mesh.uplink", "mqtt.fast_path", "features.health.reporter")

began = ticks_ms()
for name in _OTHERS + tuple("store." + name for name in _STORE):
    __import__("midge." + name)
loaded = ticks_ms()
open_broker(load_settings())
print(ticks_diff(loaded, began), ticks_diff(ticks_ms(), loaded))
