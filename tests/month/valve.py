"""A valve on MicroPython and umqtt.simple. It reports each command at QoS 1.

Like umqtt.robust, it answers a broken connection by sending the same report again, before all else.
"""

import sys
import time

from umqtt.simple import MQTTClient, MQTTException

reports = []
dials = commands = 0


def obey(topic, command):
    global commands
    commands += 1
    reports.append("%d" % commands)
    print("obeyed", command.decode())


client = MQTTClient("valve", "127.0.0.1", int(sys.argv[1]), "device", sys.argv[2])
client.set_callback(obey)
while True:
    dials += 1
    client.set_last_will("valve/gone", "%d" % dials, qos=1)
    try:
        if not client.connect(clean_session=False):
            client.subscribe("cmd/valve", 1)
        print("connected", dials)
        while True:
            while reports:
                client.publish("valve/state", reports[0], qos=1)
                print("reported", reports.pop(0))
            client.wait_msg()
    except (OSError, IndexError, MQTTException):  # IndexError is how it meets a closed socket.
        client.sock.close()
        time.sleep(0.1)
