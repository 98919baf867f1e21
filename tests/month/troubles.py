"""What goes wrong in a bad month. Each trouble starts and ends with the link up."""

import itertools

from tests.month.books import Absence, told_of

_FAR_VALUES = 300
# With PSRAM, the tables of sessions and retained topics would take minutes to fill.
_STARTS_MAX = 120
_TAGS_MAX = 5000
_STATUSES = "boiler/status", "fridge/status"


def prepare(house):
    """Retain some values upstream, and give two devices their place in the retained table."""
    for number in range(_FAR_VALUES):
        house.office.send(f"zig/{number}", "far", retain=True)
        house.office.finish(but=10)
    for topic in _STATUSES:
        house.switch.send(topic, "new", retain=True)
    house.books.doubt(len(_STATUSES))
    house.audit()


def _flood(house, share):
    """Publish so much of the store's size, and end with crumbs that fill what room is left."""
    total, random = house.site.report()["store"]["size"] * share, house.random
    sizes = []
    while sum(sizes) < total:
        sizes.append(random.randint(20, random.choice([400, int(total) // 150])))
    house.read_meter(sizes + sorted(random.choices(range(300), k=100), reverse=True) + [0] * 20)


def _cut_in_a_burst(house):
    counter = house.site.device("counter", filters=["counter/reset"], persistent=True).join()
    cut_at = house.random.randrange(5, 35)
    for number in range(40):
        house.publish(counter, "meter/count", 2, house.random.randint(20, 300))
        counter.finish(but=4)
        if number == cut_at:
            house.books.doubt(len(counter.unanswered))
            house.cut_power()
    counter.finish()
    counter.leave()


def _cut_at_rest(house):
    house.cut_power()


def _outage(house, lose, restore, cut):
    before = house.books.uplink_gaps
    house.lose_link(lose)
    for _ in range(house.random.randint(50, 150)):
        house.publish(house.switch, "weather/wind", 0, 100)
    house.routine()
    _flood(house, 1.05)
    for _ in range(2):
        house.routine()
        house.log()
    house.pass_time(60)  # QoS 0 messages are on flash within seconds, but not at once.
    cut(house)
    house.routine()
    house.log()
    house.regain_link(restore)
    house.log()
    assert not house.logger.unanswered, "the logger is still refused"
    house.audit()
    assert house.books.uplink_gaps > before, "the spool never filled, so this proved nothing"


def pulled_cable(house):
    _outage(house, house.site.cable.pull, house.site.cable.plug, _cut_at_rest)


def dead_bridge(house):
    _outage(house, house.site.bridge.kill, house.site.bridge.start, _cut_in_a_burst)


def _abandon(house, name, topics):
    device = house.site.device(name, filters=[topics], persistent=True, redials=False).join()
    device.leave()
    absence = Absence(name, topics, house.books.now)
    house.books.absences.append(absence)
    return absence


def come_back(house, absence):
    """An absent client returns for all that it is owed, and then ends its session."""
    device = house.site.device(absence.name, persistent=True, redials=False).join()
    if device.session_present:
        house.catch_up(device)
    house.see_losses()
    house.books.check_return(absence, device)
    device.leave()
    house.site.device(absence.name, redials=False).join().leave()


def abandoned_wildcard(house):
    """One `mosquitto_sub -c -q 1 -t '#'` that stays away for the rest of the month."""
    _abandon(house, "forgotten", "#")
    _flood(house, 0.6)
    house.audit()
    assert house.books.recorded["S", "forgotten"], "it never filled, so this proved nothing"


def absent_dashboard(house):
    absence = _abandon(house, "dashboard", "meter/#")
    _flood(house, 0.6)
    house.routine()
    house.random.choice([_cut_at_rest, _cut_in_a_burst])(house)
    house.routine()
    come_back(house, absence)
    house.audit()


def watchers(house):
    """A filter that covers the valve's takes nothing from it, whether its session lasts or not."""
    for topics in house.random.sample(["#", "+/valve", "+/+"], 3):
        for persistent in (False, True):
            options = {"qos": house.random.randint(0, 1), "persistent": persistent}
            watcher = house.site.device(
                "watcher", filters=[topics], redials=False, **options
            ).join()
            house.drain()  # By now the bridge has heard of the filter.
            house.routine()
            watcher.leave()
        house.site.device("watcher", redials=False).join().leave()  # which ends its session


def far_values(house):
    """One look at the upstream broker's retained values leaves the board's own their room."""
    visitor = house.site.device("visitor", filters=["zig/#"], redials=False).join()
    house.wait(
        lambda: len({message.topic for message in visitor.messages}) == _FAR_VALUES,
        lambda: f"{_FAR_VALUES} retained values from upstream; {len(visitor.messages)} came",
    )
    visitor.leave()
    house.routine()
    house.cut_power()
    house.switch.send("heater/mode", "frost", retain=True)
    house.routine()
    assert house.site.retained("heater/mode") == {"heater/mode": "frost"}
    house.books.doubt(1)
    house.audit()


def forgetful_program(house):
    """It takes a new client id at each start, and asks for a persistent session."""
    starts, sessions = itertools.count(), -1
    while sessions < (sessions := house.site.report()["sessions"]) < _STARTS_MAX:
        for number in itertools.islice(starts, 12):
            options = {"filters": ["cmd/program"], "persistent": True, "redials": False}
            house.site.device(f"program-{number}", **options).join().leave()
    assert len(house.site.ask("queue", "sessions")[0]) > 2


def crowd(house):
    """Every slot is taken, and then every subscription. The owner can still look."""
    assert house.switch.subscribe(["switch/led"])  # or it would give way after a quiet moment
    guests = []
    while not guests or guests[-1].is_ready:
        name = f"guest-{len(guests)}"
        guests.append(house.site.device(name, filters=[name], redials=False))
        guests[-1].try_to_join()
    numbers = itertools.count()
    is_roomy = house.site.report().get("limits", {}).get("subscriptions", 0) > 5000
    tail = "x" * 200 * is_roomy  # Long filters use up a large heap's share sooner.
    for batch in (25, 1):
        while guests[0].subscribe([f"hoard/{n}{tail}" for n in itertools.islice(numbers, batch)]):
            pass
    house.routine()
    assert house.site.report()["counters"].keys() >= {"refused/clients", "refused/subscriptions"}
    assert house.site.retained("+/status").keys() >= set(_STATUSES)
    house.site.ask("queue", "sessions")
    for guest in guests:
        guest.leave()
    house.switch.paho.unsubscribe("switch/led")


def _cut_with(house, topic, survives):
    """Cut the power of the board and of a device that keeps its state in a retained topic."""
    device = house.site.device(topic.split("/")[0])
    will_qos, birth_qos = house.random.choices([0, 1], k=2)
    device.paho.will_set(topic, "offline", will_qos, True)
    device.on_ready = lambda: device.send(topic, "online", birth_qos, True)
    device.join()
    house.wait(lambda: house.last_upstream(topic) == "online", f"{topic} to be online")
    house.pass_time(4)
    house.routine()
    device.redials = survives
    house.cut_power()
    house.wait(lambda: not survives or (device.connections == 2 and device.is_ready), device.name)
    house.pass_days(0.01)
    house.drain()
    truth = "online" if survives else "offline"
    house.wait(lambda: house.last_upstream(topic) == truth, f"{topic} to be {truth} upstream")
    assert house.site.retained(topic) == {topic: truth}
    device.leave()


def shared_power_cut(house):
    """The boiler dies with the board and stays dead. The fridge comes back."""
    _cut_with(house, "boiler/status", survives=False)
    _cut_with(house, "fridge/status", survives=True)
    house.books.doubt(5)  # three births and two wills
    house.audit()


def full_retained_table(house):
    """What the table cannot take is recorded, and what it took outlives a power cut."""
    house.lose_link(house.site.cable.pull)  # or the bridge would supply what the table lacks
    tagger = house.site.device("tagger", mqtt5=True, redials=False).join()
    room = house.site.report()["limits"]["retained"]
    sent = min(room + 50, _TAGS_MAX)
    for number in range(sent):
        tagger.send(f"tag/{number}", "1", retain=True)
        tagger.finish(but=16)
    tagger.finish()
    tagger.leave()
    house.routine()
    house.cut_power()
    house.see_losses()
    kept, missed = len(house.site.retained("tag/#")), house.books.recorded["T", ""]
    assert kept + missed == sent and (missed or sent <= room)
    house.regain_link(house.site.cable.plug)
    house.books.doubt(sent)
    house.audit()


def close(house):
    """Everybody who is away comes back, and the upstream broker has been told of every gap."""
    for absence in list(house.books.absences):
        come_back(house, absence)
    house.audit()
    gaps, messages = house.books.uplink_gaps, house.office.messages
    house.wait(
        lambda: told_of(messages, house.gap_topic) == gaps,
        lambda: f"notices of {gaps} skipped messages; {told_of(messages, house.gap_topic)} came",
    )
    reader = house.site.far_device("reader", filters=["zig/#"]).join()
    house.wait(lambda: len(reader.messages) == _FAR_VALUES, "the upstream broker's own values")


# In any order. The retained table comes after them, as it stays full.
SHUFFLED = [
    pulled_cable,
    dead_bridge,
    abandoned_wildcard,
    absent_dashboard,
    watchers,
    far_values,
    forgetful_program,
    crowd,
    shared_power_cut,
]
