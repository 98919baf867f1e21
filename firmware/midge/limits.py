"""Every bound on RAM and time.

The "limits" table of the settings overrides any of them. At each start, sizing.py then lowers
the tables to what this heap and these sockets hold, and fits the sizes that were not given.
"""


class Limits:
    # Tables
    clients = 500  # connected at once
    sessions = 10_000  # persistent sessions, connected or not
    subscriptions = 100_000  # over all clients, queues and links
    filter_bytes = 64 << 20  # of heap for those
    queues = 1024  # with endpoints
    consumers = 4096  # of queues, replay, $get and $latest; and as many requests awaiting a reply
    retained = 200_000  # topics

    # One packet
    packet_bytes = 1 << 20  # largest accepted
    buffer_bytes = 2048  # largest kept in RAM; longer messages stream through the store
    burst_bytes = 4096  # relayed at once by the fast path; 0 leaves it out, to save heap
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

    # The application
    application_bytes = 0  # of heap that no table may take
