"""Every bound on RAM and time.

A board profile, or the "limits" table of the settings, overrides any of them. In a small heap,
startup.py first halves buffer_bytes and send_bytes.
"""


class Limits:
    # Tables
    clients = 8  # connected at once
    sessions = 16  # persistent sessions, connected or not
    subscriptions = 256  # over all clients, queues and links
    queues = 8  # with endpoints
    consumers = 16  # of queues, replay, $get and $latest; and as many requests awaiting a reply
    retained = 1024  # topics

    # One packet
    packet_bytes = 66 * 1024  # largest accepted
    buffer_bytes = 2048  # largest held in RAM; longer messages stream through the store
    burst_bytes = 2048  # relayed at once by the fast path; 0 leaves it out, to save heap
    topic_bytes = 250
    topic_levels = 32

    # One connection
    send_bytes = 512  # gathered for one write; as much again may wait for a slow reader
    window = 16  # stored messages in flight, and QoS 2 messages being received
    topic_aliases = 8
    connect_seconds = 10  # from accepting a connection to its CONNECT
    keepalive_seconds = 0  # longest keepalive granted to MQTT 5 clients; 0 for any

    # One turn of the loop
    turn_records = 64  # records that one backlog or retained scan may read

    # The store
    backlog_percent = 50  # of the store, for a backlog that has no quota of its own
    lazy_seconds = 3  # longest that a kept QoS 0 message waits for flash
