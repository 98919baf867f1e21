"""The accounts of a month: what was published, what arrived, and what the board says it missed."""

import json
from collections import Counter
from dataclasses import dataclass, field

WEEK = 7 * 86400


def label(message):
    """Every payload starts with a word that no other message on its topic has."""
    return message.topic, bytes(message.payload).partition(b" ")[0].decode()


def _sample(labels):
    return f"{len(labels)}, such as {sorted(labels)[:3]}"


def told_of(messages, topic):
    """Add up a consumer's notices of gaps. One may come twice, like any message at QoS 1."""
    notices = {bytes(message.payload) for message in messages if message.topic == topic}
    return sum(json.loads(notice)["count"] for notice in notices)


@dataclass
class Absence:
    """A persistent session whose client has gone."""

    name: str
    filter: str
    left_at: float
    owed: set = field(default_factory=set)
    owed_in_first_week: int = 0
    doubtful: int = 0


class Books:
    def __init__(self):
        self.now = 0  # seconds since the month began
        self.published = set()  # labels of what the board has taken from its clients
        self.promised = set()  # those for which MQTT 5 said that nobody had missed them
        self.recorded = Counter()  # the board's losses, by kind and name
        self.absences = []
        self._doubtful = self._surplus = 0

    def publish(self, name, qos):
        self.published.add(name)
        for absence in self.absences if qos else ():
            if name[0].startswith(absence.filter.removesuffix("#")):
                absence.owed.add(name)
                absence.owed_in_first_week += self.now < absence.left_at + WEEK

    def doubt(self, count):
        """Allow that so many messages are recorded as missed, and yet arrive.

        That is right for a retained value, which a link sends later, and for a message whose
        publisher sends it again after a power cut. For all others the gaps are exact.
        """
        self._doubtful += count
        for absence in self.absences:
            absence.doubtful += count

    @property
    def uplink_gaps(self):
        return self.recorded["U", "uplink"]

    def check_uplink(self, arrived):
        missing, gaps = self.published - arrived, self.uplink_gaps - self._surplus
        assert not missing & self.promised, f"stored, then lost: {_sample(missing & self.promised)}"
        is_right = 0 <= gaps - len(missing) <= self._doubtful
        assert is_right, f"the uplink has gaps of {gaps}, but missed {_sample(missing)}"
        self._surplus += gaps - len(missing)
        self._doubtful = 0

    def check_return(self, absence, device):
        """Its client is back, and has been sent all that waited."""
        self.absences.remove(absence)
        gaps = self.recorded["S", absence.name]
        if not device.session_present:
            has_rights = self.now < absence.left_at + WEEK and absence.owed & self.promised
            assert not has_rights, f"{absence.name} lost its session within a week"
            least = absence.owed_in_first_week if absence.owed & self.promised else 0
            assert gaps >= least, f"{absence.name} lost {least} or more, but {gaps} are recorded"
            return
        missing = absence.owed - set(map(label, device.messages))
        assert not missing & self.promised, f"stored, then lost: {_sample(missing & self.promised)}"
        # A session on "#" is also owed what came down the link, which these books do not follow.
        is_right = 0 <= gaps - len(missing) <= (gaps if absence.filter == "#" else absence.doubtful)
        assert is_right, f"{absence.name} has gaps of {gaps}, but missed {_sample(missing)}"
