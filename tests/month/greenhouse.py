"""The devices that are always there, what they do every day, and the promises made to them."""

import itertools

from tests.month.books import Books, label
from tests.month.site import NAME

DAY = 86400
_REPEAT_SECONDS = (0.25, 0.5, 1, 1, 2, 2, 4, 4, 8, 16, 32, 64)
_LINK_SILENCE_SECONDS = 10  # after which a board takes its link for dead


class Greenhouse:
    def __init__(self, site, random):
        self.site, self.random, self.books = site, random, Books()
        self.wait = site.network.wait
        self.is_linked = True
        self._numbers = itertools.count(1)
        self._presses, self._cuts = [], 0
        self._arrived, self._read_to = set(), 0
        self.office = site.far_device("office", filters=["#"]).join()
        # The lamp also witnesses the wills, which nobody else could count.
        self.lamp = site.device("lamp", filters=["switch/press", "+/gone"], persistent=True).join()
        self.switch = site.device("switch", has_will=True).join()
        self.logger = site.device("logger", in_flight=1, redials=False)
        self._logged = {}  # labels that await their acknowledgement, by packet id
        self._valve = site.start_valve()
        self.wait(lambda: self._valve_said("connected"), "the valve to connect")
        self._repeat(self._command_from_afar, self._has_obeyed, "a first command")

    def publish(self, device, topic, qos=1, size=0):
        """Return the message's label and its packet id."""
        name = topic, str(next(self._numbers))
        self.books.publish(name, qos)
        return name, device.send(topic, f"{name[1]} ".ljust(size, "x"), qos)

    def routine(self):
        """Every press reaches the lamp, and every command the valve."""
        for _ in range(self.random.randint(2, 5)):
            self._presses.append(self.publish(self.switch, "switch/press")[0])
        commands = [self.publish(self.switch, "cmd/valve")[0][1]]
        if self.is_linked:
            commands += [self._command_from_afar() for _ in range(self.random.randint(1, 3))]
        self.wait(
            lambda: len(self._lit()) >= len(self._presses),
            lambda: f"the lamp, which got {len(self._lit())} of {len(self._presses)} presses",
        )
        assert self._lit() == self._presses, "presses came twice, or out of order"
        self.switch.finish()
        self.lamp.finish()
        self.wait(
            lambda: all(map(self._has_obeyed, commands)),
            lambda: (
                f"the valve, which got {sum(map(self._has_obeyed, commands))} "
                f"of {len(commands)} commands"
            ),
        )
        self.wait(
            lambda: len(self._valve_said("reported")) == len(self._valve_said("obeyed")),
            "the board to take the valve's report",
        )
        for name, count in (
            ("lamp", self.lamp.connections),
            ("switch", self.switch.connections),
            ("valve", len(self._valve_said("connected"))),
        ):
            assert count == 1 + self._cuts, f"the board hung up on the {name}"

    def log(self):
        """The logger wakes, and sends one message at a time until it is hung up on."""
        for _ in range(3):
            name = "logger/line", str(next(self._numbers))
            self._logged[self.logger.send(name[0], name[1].ljust(200))] = name
        logger = self.logger
        if logger not in self.site.network.devices:
            self.site.network.devices.append(logger)
        logger.dial()
        self.wait(lambda: not (logger.unanswered and logger.paho.socket()), "the logger's answers")
        logger.leave()
        for packet_id in self._logged.keys() - logger.unanswered:
            self.books.publish(self._logged.pop(packet_id), 1)

    def read_meter(self, sizes):
        """Publish a burst over MQTT 5, which says of each message whether anybody missed it."""
        meter, sent = self.site.device("meter", mqtt5=True, redials=False).join(), []
        for size in sizes:
            sent.append(self.publish(meter, "meter/reading", size=size))
            meter.finish(but=8)
        meter.finish()
        meter.leave()
        self.books.promised |= {name for name, packet in sent if meter.answers[packet].value < 0x80}

    def cut_power(self):
        self._cuts += 1
        self.site.board.power_cut()
        self.wait(
            lambda: (
                all(
                    device.connections > self._cuts and device.is_ready
                    for device in (self.lamp, self.switch)
                )
                and len(self._valve_said("connected")) > self._cuts
            ),
            "the devices to get back in after a power cut",
        )

    def pass_time(self, seconds):
        self.books.now += seconds
        self.site.board.advance_time(seconds, step=seconds / 200)

    def pass_days(self, days):
        """The bridge's clock does not jump, so the cable is out for that moment."""
        if self.is_linked:
            self.site.cable.pull()
        self.pass_time(days * DAY)
        if self.is_linked:
            self.site.cable.plug()

    def lose_link(self, how):
        how()
        self.is_linked = False
        self.pass_time(_LINK_SILENCE_SECONDS)

    def regain_link(self, how):
        how()
        self.is_linked = True
        self.drain()

    def drain(self):
        """Wait until the upstream broker has all that the board holds for it."""
        self._repeat(
            lambda: self.publish(self.lamp, "lamp/marker")[0],
            lambda name: name in self.arrived(),
            "the spool to drain",
        )

    def catch_up(self, device):
        """Wait until a subscriber to the meter has all that the board holds for it."""
        self._repeat(
            lambda: self.publish(self.lamp, "meter/marker")[0],
            lambda name: name in map(label, device.messages[-20:]),
            f"the backlog of {device.name} to drain",
        )

    def arrived(self):
        self._arrived.update(map(label, self.office.messages[self._read_to :]))
        self._read_to = len(self.office.messages)
        return self._arrived

    def see_losses(self):
        """As the owner would: a loss makes the board unwell, until `midge seen`."""
        [status] = self.site.ask("status")
        if status["nodes"][0].get("lost"):
            assert not status["well"]
            for loss in self.site.ask("seen")[0]:
                self.books.recorded[loss["kind"], loss["name"]] += loss["count"]

    def audit(self):
        """Nothing stored is lost, and the uplink's gaps add up to what did not arrive."""
        self.drain()
        self.routine()
        self.drain()
        self.see_losses()
        self.books.published |= {("valve/state", n) for n in self._valve_said("reported")}
        self.books.published |= set(map(label, self.lamp.messages))
        self.books.check_uplink(self.arrived())

    def last_upstream(self, topic):
        payloads = [message.payload for message in self.office.messages if message.topic == topic]
        return payloads[-1].decode() if payloads else None

    @property
    def gap_topic(self):
        return f"midge/{NAME}/gap"

    def _repeat(self, send, has_arrived, what):
        """Send until the latest one arrives, as any may meet a full spool or no subscription."""
        for seconds in _REPEAT_SECONDS:
            sent = send()
            if self.site.network.serve(lambda sent=sent: has_arrived(sent), seconds):
                return
        raise AssertionError(f"waited {sum(_REPEAT_SECONDS):.0f} s for {what}")

    def _lit(self):
        """Return the presses that the lamp got. MQTT allows a repeat that is marked as one."""
        presses = []
        for message in self.lamp.messages:
            if message.topic == "switch/press" and not (message.dup and label(message) in presses):
                presses.append(label(message))
        return presses

    def _command_from_afar(self):
        command = str(next(self._numbers))
        self.office.send("cmd/valve", command)
        return command

    def _has_obeyed(self, command):
        return command in self._valve_said("obeyed")

    def _valve_said(self, verb):
        return [line.split()[1] for line in list(self._valve.lines) if line.startswith(verb)]
