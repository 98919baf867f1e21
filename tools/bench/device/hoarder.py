"""A board that fills its spool, then hands it to a UDP parent: NAME STORE PORT KEY COUNT."""

import sys

from midge import Broker

name, store, port, key, count = sys.argv[1:]
parent = {"type": "udp", "host": "127.0.0.1", "port": int(port), "key": key}
broker = Broker({"name": name, "store": {"path": store}, "uplink": {"via": [parent]}})
for number in range(int(count)):
    broker.node.application.call(
        lambda text: broker.publish(f"site/{name}/tank/level", text), f"{number:64}"
    )
broker.poll()
print("ready")
broker.run()
