"""The MQTT client that a board or a bridge is to an upstream broker. It does no I/O of its own."""
