"""`midge queue`, `get`, `replay` and `request`, against the firmware on the unix port."""

import json

from paho.mqtt.packettypes import PacketTypes

from tools.kit.client import properties
from tools.kit.processes import Midge, wait_until


def lines(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_queue_from_creation_to_deletion(start, connect, midge):
    sim = start("")
    client = connect(sim.port)
    create = ["queue", "create", "jobs", "job/>", "!job/x", "--shared", "--max-redeliveries", 0]
    assert midge(sim, *create).exit_code == 0
    assert "already" in midge(sim, "queue", "create", "jobs").output
    assert "name" in midge(sim, "queue", "create", "a/b").output
    for n in range(60):
        client.publish("job/1", n)
    client.publish("job/\x1b[2J", "x" * 9000)

    ((row,),) = lines(midge(sim, "queue", "list", "--json"))
    assert (row["name"], row["messages"], row["filters"]) == ("jobs", 61, ["!job/x", "job/+/#"])
    assert row["options"] == {"exclusive": False, "max_redeliveries": 0}
    rows = lines(midge(sim, "queue", "browse", "jobs", "--json", "--format", "text"))
    assert [row["payload"] for row in rows[:60]] == [str(n) for n in range(60)]
    shown = midge(sim, "queue", "browse", "jobs").output
    assert shown.endswith("(9000 bytes)\n") and "\x1b" not in shown

    with connect(sim.port, prepare=lambda paho: paho.manual_ack_set(True)) as worker:
        worker.subscribe("$queue/jobs")
        worker.wait_for(1)
        assert "consumers" in midge(sim, "queue", "delete", "jobs", "--force").output
    wait_until(lambda: "[redeliveries, from jobs]" in midge(sim, "queue", "browse", "dead").output)
    assert "60 messages" in midge(sim, "queue", "delete", "jobs").output
    assert midge(sim, "queue", "purge", "jobs").output == "discarded 60 messages\n"
    sim.kill()
    sim.start()
    sim.wait_for("ready")
    assert midge(sim, "queue", "delete", "jobs").output == "deleted queue jobs and 0 messages\n"
    assert "jobs" not in midge(sim, "queue", "list").output


def test_an_abandoned_session_is_shown_and_removed(start, connect, midge):
    sim = start("[limits]\nsessions = 32\n")
    names = [f"sensor-with-a-long-name-{n:02}" for n in range(14)]  # more than one page
    for name in names:
        client = connect(sim.port, name, persistent=True)
        client.subscribe("t")
        client.paho.disconnect()
    connect(sim.port, "here", persistent=True).publish("t", "1")
    (rows,) = lines(midge(sim, "queue", "sessions", "--json"))
    assert [(row["name"], row["messages"]) for row in rows] == [("here", 0)] + [
        (name, 1) for name in names
    ]
    assert "is connected" in midge(sim, "queue", "remove-session", "here").output
    assert "1 messages" in midge(sim, "queue", "remove-session", names[0]).output
    assert not connect(sim.port, names[0], persistent=True).session_present


def test_get(start, connect, midge):
    sim = start("")
    client = connect(sim.port)
    for n in range(100):
        client.publish(f"s/{n}", n, qos=0, retain=True)
    client.publish("sync")
    assert midge(sim, "get", "s/7").output == "s/7 7\n"
    assert len(lines(midge(sim, "get", "s/*", "--json"))) == 100
    nothing = midge(sim, "get", "t/#")
    assert (nothing.exit_code, nothing.output) == (5, "midge: nothing is retained on t/#\n")


def test_replay(start, connect, midge, keep):
    sim = start("")
    client = connect(sim.port)
    assert "--record" in midge(sim, "replay").output
    assert "recording t/#" in midge(sim, "replay", "--record", "t/#", "--quota", "1k").output
    for n in range(80):
        client.publish(f"t/{n % 2}", n, UserProperty=[("midge-gap", "1")] * (n == 79))
    logged = lines(midge(sim, "replay", "--json", "--format", "json"))
    assert 20 < len(logged) < 80 and logged[-1]["payload"] == 79
    assert midge(sim, "replay", "--last", 1).output.split()[2::3] == ["78", "79"]
    assert "no longer" in midge(sim, "replay", "--after", 1).output
    assert len(lines(midge(sim, "replay", "--since", "2024-01-01", "--json"))) == len(logged)
    assert "no logged" in midge(sim, "replay", "--since", "2050-01-01").output

    follower = keep(Midge("replay", "--after", logged[-2]["id"], "--follow", "--port", sim.port))
    follower.wait_for("t/1 79")
    client.publish("t/0", 80)
    follower.wait_for("t/0 80")
    assert len(follower.lines) == 2
    assert "recording nothing: 0 messages" in midge(sim, "replay", "--stop").output


def test_request(start, connect, midge):
    sim = start("")

    def respond(name, ignored=0):
        def on_request(paho, _, request):
            client.messages.append(request)
            if len(client.messages) > ignored:
                asked = request.properties
                echo = properties(PacketTypes.PUBLISH, CorrelationData=asked.CorrelationData)
                paho.publish(asked.ResponseTopic, name.encode() + request.payload, properties=echo)

        client = connect(sim.port)
        client.paho.on_message = on_request
        client.subscribe("who" if not ignored else "deaf")

    nobody = midge(sim, "request", "who")
    assert (nobody.exit_code, nobody.output) == (5, "midge: nobody serves who\n")
    respond("a")
    assert midge(sim, "request", "who", "!", "--seconds", 60).output == "a!\n"
    respond("b")
    survey = ["request", "who", "--survey", "--seconds", 0.3]
    wait_until(lambda: sorted(midge(sim, *survey).output.split()) == ["a", "b"])
    respond("c", ignored=2)
    assert "no reply" in midge(sim, "request", "deaf", "--seconds", 0.05).output
    assert midge(sim, "request", "deaf", "--seconds", 0.1, "--resends", 500).output == "c\n"
