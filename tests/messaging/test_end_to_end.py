"""A board's own build of the firmware, a cable and a bridge, with stock clients at both ends."""

from tools.kit.processes import wait_until


def test_a_boards_queue_serves_both_ends_of_the_cable(start, connect, midge, tmp_path):
    cable = tmp_path / "cable"
    settings = 'name = "shed"\n[[queues]]\nname = "jobs"\nexclusive = false\n'
    board = start(settings, "sim", "--heap", "600k", "--serial", cable)
    bridge = start("", "bridge", "--device", cable)
    near, far = connect(board.port), connect(bridge.port)
    near.subscribe("$queue/jobs")
    wait_until(lambda: far.subscribe("$queue/jobs") == 1)
    wait_until(lambda: far.publish("$queue/jobs", "probe") == 0 and far.messages)
    for n in range(20):
        far.publish("$queue/jobs", n)

    def jobs(client):
        return [int(payload) for payload in client.payloads if payload != b"probe"]

    wait_until(lambda: len(jobs(near) + jobs(far)) >= 20)
    assert jobs(near) and jobs(far) and sorted(jobs(near) + jobs(far)) == list(range(20))

    assert "jobs" in midge(bridge, "queue", "list", "--node", "shed").output
    midge(bridge, "replay", "--record", "tank/#", "--node", "shed")
    near.publish("tank/level", 7, retain=True)
    since = ["replay", "--node", "shed", "--since"]  # the board has the time from the bridge
    assert midge(bridge, *since, "2021-01-01").output.endswith(" tank/level 7\n")
    assert midge(bridge, *since, "2050-01-01").exit_code == 5
    assert midge(bridge, "get", "tank/*", "--node", "shed").output == "tank/level 7\n"
