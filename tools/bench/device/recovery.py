"""Starts a broker as main.py does. Prints the milliseconds of that, and the spool's messages."""

import gc
from time import ticks_diff, ticks_ms  # type: ignore[attr-defined]

from midge.launch import load_settings, open_broker

_STORE = ("blockmap", "inplace", "mount", "recovery")
_OTHERS = ("broker", "assemble", "mesh.uplink", "mqtt.fast_path", "features.health.reporter")

# The code is loaded first, with collections as frequent as in open_broker().
gc.threshold(8192)  # type: ignore[attr-defined]
for name in _OTHERS + tuple("store." + name for name in _STORE):
    __import__("midge." + name)
began = ticks_ms()
broker = open_broker(load_settings())
print(ticks_diff(ticks_ms(), began), broker.node.backlogs(b"U")[0].count)
