"""Logins, rules, ownership and Message VPNs."""

from midge import Broker, MidgeError, cbor
from tools.flash.nor import Noise, NorFlash, nor_medium
from tools.kit import packets
from tools.kit.rig import Rig

BAD_LOGIN, FORBIDDEN, FULL = 0x86, 0x87, 0x97
# RFC 7914, section 11: the password "passwd" with the salt "salt", in one round.
HASH = "pbkdf2-sha256:1:73616c74:55ac046e56e3089fec1691c22544b605f94185216dde0465e68b9d57c20dacbc"
ANONYMOUS, CABLE = {"anonymous": True}, {"admin": True}


def user(name, **more):
    return dict(more, name=name, password=HASH)


def login(rig, name, client_id=b"", password=b"passwd", **options):
    return rig.connect(client_id, login=(name, password), **options)


def case_only_the_right_password_gets_in():
    rig = Rig(users=[user("ann")])
    for _ in range(2):  # the second time, the right one is remembered
        for name, password, version, code in (
            (b"ann", b"passwe", 5, BAD_LOGIN),
            (b"ann", b"", 4, 4),
            (b"bob", b"passwd", 5, BAD_LOGIN),
            (b"anonymous", b"", 5, BAD_LOGIN),
            (b"$cable", b"", 5, BAD_LOGIN),
            (b"ann", b"passwd", 3, 0),
        ):
            assert login(rig, name, b"c", password, version=version).code == code
            rig.wait(1)
    assert [rig.connect(version=version).code for version in (5, 4)] == [FORBIDDEN, 5]
    assert rig.connect(listener=ANONYMOUS).code == 0
    assert login(rig, b"bob", listener=ANONYMOUS).code == BAD_LOGIN


def case_names_mean_nothing_where_the_only_users_are_admins():
    for users in ([], [user("root", admin=True)]):
        peer = login(Rig(users=users), b"whoever", listener=ANONYMOUS)
        assert peer.code == 0 and peer.publish(b"$admin/x") == FORBIDDEN


def case_guesses_come_one_a_second_and_delay_no_other_user():
    rig = Rig(users=[user("ann"), user("bob")])
    guessers = [login(rig, b"ann", password=b"%d" % number) for number in range(4)]
    guessers.append(login(rig, b"ann"))
    assert login(rig, b"bob").code == 0
    for answered in range(1, 6):
        assert sum(bool(peer.send() or peer.answers) for peer in guessers) == answered
        rig.wait(1)
    assert [peer.code for peer in guessers] == [BAD_LOGIN] * 4 + [0]
    assert rig.counters["login/failed"] == 4


def case_guesses_do_not_delay_a_client_that_has_logged_in_before():
    rig = Rig(users=[user("ann", client_ids=["lamp"])])
    login(rig, b"ann", b"fan").hang_up()
    for number in range(4):
        login(rig, b"ann", b"guess%d" % number, b"wrong")
    assert login(rig, b"ann", b"lamp").code == login(rig, b"ann", b"fan").code == 0
    guesses = [login(rig, b"ann", client_id, b"wrong") for client_id in (b"fan", b"lamp")]
    assert [peer.code for peer in guesses] == [BAD_LOGIN, None]


def case_what_follows_connect_waits_for_the_login():
    rig = Rig(users=[user("ann")])
    reader = login(rig, b"ann")
    reader.subscribe(b"a")
    for password, size, count in ((b"passwd", 3000, 1), (b"passwd", 9000, 0), (b"wrong", 1, 0)):
        data = packets.connect(login=(b"ann", password)) + packets.publish(5, b"a", bytes(size))
        rig.open().send(data)
        assert len(reader.take()) == count
    assert rig.counters["refused/early_input"] == 1


def _home(**settings):
    tenant = user("tenant", publish=["room/*/set"], subscribe=["room/#", "!room/safe/>"])
    rig = Rig(users=[user("owner"), tenant, user("display", subscribe=["#"])], **settings)
    return rig, login(rig, b"owner", b"owner"), login(rig, b"tenant", b"tenant")


def case_rules_cover_live_retained_and_queued_messages():
    rig, owner, tenant = _home()
    topics = [b"bank", b"room/1/heat", b"room/safe/code"]
    for topic in topics:
        owner.publish(topic, b"x", 1, True)
    away = login(rig, b"tenant", b"away", durable=True)
    for peer in (tenant, away):
        assert peer.subscribe(b"#") == 1 and peer.topics() == topics[1:2]
    away.hang_up()
    for qos in (0, 1):
        for topic in topics:
            owner.publish(topic, b"y", qos)
        assert tenant.topics() == topics[1:2]
    for wanted in (b"bank", b"room/safe/+", b"$SYS/#", b"$share/g/room/#", b"$queue/q"):
        assert tenant.subscribe(wanted) > 0x80, wanted
    assert tenant.subscribe(b"$share/g/room/1/+") == 1
    rig.power_cycle()
    for topic in topics:
        rig.broker.publish(topic.decode())
    assert login(rig, b"tenant", b"away", durable=True).topics() == topics[1:2] * 2


def case_rules_cover_publishing_wills_and_large_messages():
    rig, owner, tenant = _home()
    owner.subscribe(b"#")
    programs = rig.flash.programs
    for qos in (0, 1, 2):
        for size in (1, 10_000):
            code = tenant.publish(b"bank", bytes(size), qos, size > 1)
            assert code == (FORBIDDEN if qos else None)
    assert rig.flash.programs == programs
    assert login(rig, b"display").publish(b"room/1/set") == FORBIDDEN  # no rule is no right
    assert login(rig, b"tenant", will=(b"bank", b"", 0, b"")).code == FORBIDDEN
    login(rig, b"tenant", will=(b"room/1/set", b"", 0, b"")).hang_up()
    assert tenant.publish(b"room/2/set") == 0
    assert owner.topics() == [b"room/1/set", b"room/2/set"]


def case_rules_cover_the_messaging_prefixes():
    _, owner, tenant = _home(queues=[{"name": "jobs", "filters": ["bank"]}])
    owner.publish(b"bank", b"x", 1, True)
    for wanted in (b"$queue/jobs", b"$endpoint/e/room/1", b"$get/bank", b"$get/#", b"$latest/#"):
        assert tenant.subscribe(wanted) == FORBIDDEN, wanted
    tenant.subscribe(b"$new/#")
    assert tenant.publish(b"$queue/jobs") == FORBIDDEN
    assert owner.publish(b"$lend/x") == owner.subscribe(b"$lend/#") == FORBIDDEN
    assert owner.subscribe(b"$smf/$queue/>") == FORBIDDEN
    owner.publish(b"bank", b"y")
    assert not tenant.take()


def case_a_shared_subscription_ends_when_its_rule_does():
    rig = Rig(users=[user("ann")])
    login(rig, b"ann", b"c", durable=True).subscribe(b"$share/g/bank")
    rig.power_cycle(users=[user("ann", publish=["#"], subscribe=["room"])])
    assert login(rig, b"ann").publish(b"bank") == 0x10


def case_nobody_takes_over_another_users_session():
    rig = Rig(users=[user("ann", client_ids=["kept"]), user("bob")])
    rig.broker.server.gate.expect(ANONYMOUS)
    ann = login(rig, b"ann", b"c", durable=True)
    ann.subscribe(b"a")
    for _ in range(2):
        for durable in (False, True):
            assert login(rig, b"bob", b"c", durable=durable).code == FORBIDDEN
            assert rig.connect(b"c", listener=ANONYMOUS, durable=durable).code == FORBIDDEN
        assert login(rig, b"bob", b"kept").code == FORBIDDEN and ann.is_open
        rig.broker.publish("a")
        rig.power_cycle()
    assert len(login(rig, b"ann", b"c", durable=True).take()) == 2
    assert login(rig, b"ann", b"kept").code == 0


def case_a_session_from_before_there_were_users_passes_only_to_one_who_may_read_it():
    rig = Rig()
    for name in (b"c", b"d"):
        rig.connect(name, durable=True).subscribe(b"#")
    rig.broker.publish("bank", "secret")
    rig.power_cycle(users=[user("ann"), user("bob", subscribe=["room"])])
    assert login(rig, b"bob", b"c", durable=True).code == FORBIDDEN
    assert login(rig, b"ann", b"c", durable=True).payloads() == [b"secret"]
    afresh = login(rig, b"bob", b"d")
    assert afresh.code == 0 and not afresh.take()


def case_an_inbox_is_private_even_without_users():
    rig = Rig(messaging=True)
    owner, other = rig.connect(b"me", properties=b"\x19\1"), rig.connect(b"me/too")
    assert owner.properties.endswith(b"\x1a" + packets.text(b"$inbox/me"))
    assert owner.subscribe(b"$inbox/me/#") == 1 and other.subscribe(b"#") == 1
    for wanted in (b"$inbox/me/too", b"$inbox/+/x", b"$inbox/#", b"$smf/$*/>", b"$smf/$inbox/m*/>"):
        for prefix in (b"", b"$share/g/", b"$new/", b"$latest/", b"$endpoint/e/"):
            assert other.subscribe(prefix + wanted) == FORBIDDEN, prefix + wanted
    assert owner.subscribe(b"$endpoint/e/$inbox/me/#") == FORBIDDEN  # it would outlast its owner
    assert other.publish(b"$inbox/me/too", b"x", 1, True) == FORBIDDEN
    assert other.publish(b"$inbox/me/too") == 0
    assert (len(owner.take()), len(other.take())) == (1, 0)


def case_admin_is_for_admins_and_the_cable():
    for users in ([], [user("root", admin=True), user("ann", publish=["$admin/#"])]):
        rig = Rig(users=users)
        calls = []
        rig.broker.node.hooks.commands["poke"] = calls.append
        allowed = [rig.connect(listener=CABLE)] + [login(rig, b"root")] * bool(users)
        for peer in (rig.connect(listener=ANONYMOUS), login(rig, b"ann")):
            assert peer.publish(b"$admin/poke") == peer.subscribe(b"$admin/#") == FORBIDDEN
        assert not calls
        for peer in allowed:
            assert peer.publish(b"$admin/poke") == 0 and peer.publish(b"$SYS/x") == FORBIDDEN
            assert [cbor.loads(payload) for payload in peer.payloads()] == [{"result": None}]


def case_wrong_settings_stop_the_broker():
    for settings, cause in (
        ({"users": [{"name": "a", "password": "plain"}]}, "midge passwd"),
        ({"users": [{"name": "a"}]}, "midge passwd"),
        ({"users": [user("a"), user("a")]}, "name of its own"),
        ({"users": [user("a", subscibe=["a"])]}, "unknown key"),
        ({"users": [user("a", publish="a/#")]}, "must be a list"),
        ({"users": [user("a", publish=["#/a"])]}, "must come last"),
        ({"users": [user("a", vpn="nowhere")]}, "VPN"),
        ({"vpns": [{"name": "a/b"}]}, "vpns[1].name"),
        ({"vpns": [{"name": "a"}], "listeners": [{"vpn": "b"}]}, "VPN"),
        ({"listeners": [{"vpn": "b"}]}, "VPN"),
    ):
        try:
            Broker(settings, nor_medium(NorFlash(16))).close()
        except MidgeError as error:
            assert cause in str(error), error
        else:
            raise AssertionError(settings)


def case_a_vpn_is_chosen_by_user_or_by_listener():
    rig = Rig(users=[user("ann", vpn="a"), user("bob")], vpns=[{"name": "a"}])
    door, seen = {"vpn": "a", "anonymous": True}, []
    rig.broker.subscribe("$vpn/a/#", lambda message: seen.append(message.topic))
    ann, guest = login(rig, b"ann"), rig.connect(listener=door)
    assert login(rig, b"bob", listener=door).code == FORBIDDEN
    assert login(rig, b"bob", b"$vpn/a/c").code == 0x85
    ann.subscribe(b"#")
    guest.publish(b"x")
    guest.publish(b"$x")
    assert ann.topics() == [b"x"] and seen == ["$vpn/a/x"]


def case_a_vpn_that_uses_up_its_quota_leaves_the_others_theirs():
    quota = {"size": 4000, "retained": 3, "subscriptions": 2, "sessions": 3}
    rig = Rig(vpns=[dict(quota, name="a"), dict(quota, name="b")])
    for name in ("a", "b"):
        door = {"vpn": name}
        for client_id in (b"one", b"two"):
            away = rig.connect(client_id, listener=door, durable=True)
            assert away.subscribe(b"log") == away.subscribe(b"log") == 1
            away.hang_up()
        peer = rig.connect(b"writer", listener=door)
        peer.publish(b"log")  # so that those sessions do not give way
        assert peer.subscribe(b"more") == FULL
        assert [rig.connect(listener=door).code for _ in range(3)] == [0, 0, FULL]
        assert [peer.publish(b"%d" % n, b"x", 1, True) for n in range(4)] == [0, 0, 0, FULL]
        assert [peer.publish(b"0", b"", 1, True), peer.publish(b"3", b"x", 1, True)] == [0, 0]
        codes = [peer.publish(b"log", bytes(150), 2) for _ in range(20)]
        assert 10 <= codes.index(FULL) <= 12 and codes[-1] == FULL
    rig.power_cycle()
    peer = rig.connect(b"writer", listener=door)
    assert peer.publish(b"4", b"x", 1, True) == peer.publish(b"log", bytes(400), 2) == FULL
    assert rig.connect(b"one", listener=door, durable=True).take()
    assert peer.publish(b"log", bytes(400), 2) == 0


_LEVELS = [b"x", b"y", b"", b"a", b"a$", b"ab", b"$vpn", b"$x", b"$inbox", b"$queue", b"c", b"q"]
_WILDCARDS = [b"+", b"#", b"#", b"*", b"$*", b"$v*", b">"]
_PREFIXES = [b"", b"", b"$smf/", b"$share/g/", b"$get/", b"$new/", b"$latest/", b"$endpoint/q/"]


def crossings(seed):
    """Have three worlds do anything, under the same names. Return how many messages arrived."""
    noise, worlds, peers, arrived = Noise(seed), ["", "a", "ab"], {}, 0
    rig = Rig(vpns=[{"name": "a"}, {"name": "ab"}], messaging=True, limits={"sessions": 32})

    def any_of(choices):
        return choices[noise.below(len(choices))]

    def name(levels):
        start = any_of([b"", b"", b"", b"$vpn/a/", b"$vpn/ab$/", b"$inbox/c/", b"$queue/"])
        return start + b"/".join([any_of(levels) for _ in range(1 + noise.below(2))]) or b"x"

    for _ in range(120):
        key = world, client_id = any_of(worlds), any_of([b"c", b"d"])
        mark, action, peer = b"from " + world.encode(), noise.below(40), peers.get(key)
        if not (peer and peer.is_open):
            will, durable = (any_of([b"x", b"$x"]), mark, 3, b""), bool(noise.below(2))
            peers[key] = rig.connect(client_id, listener={"vpn": world}, durable=durable, will=will)
        elif action < 14:
            peer.subscribe(any_of(_PREFIXES) + any_of([b"#", name(_LEVELS + _WILDCARDS * 2)]))
        elif action < 36:
            peer.publish(name(_LEVELS), mark, noise.below(3), not noise.below(3))
        elif action < 39:
            peer.hang_up()
        else:
            rig.power_cycle()
            peers = {}
        for (world, _), peer in peers.items():
            for message in peer.take():
                # An empty message is the broker's own: it ends the answer to a $get.
                assert message.payload in (b"from " + world.encode(), b""), (seed, message.topic)
                arrived += bool(message.payload)
    return arrived


def case_nothing_crosses_between_vpns():
    assert sum(crossings(seed) for seed in range(12)) > 200
