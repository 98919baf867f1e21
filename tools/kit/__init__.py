"""What the tests and the tools share for driving a broker.

    packets     builds and reads MQTT packets                     CPython and MicroPython
    rig         a broker in this process, on modelled storage     CPython and MicroPython
    client      a stock paho client
    sockets     clients that send bare packets over TCP
    processes   starts a node, Mosquitto, a command or a MicroPython script

This file imports nothing, so that MicroPython can load the first two.
"""
