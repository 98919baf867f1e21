"""What the power-cut sweep runs. Every module here lists its own in a dict named WORKLOADS.

A workload plays the clients, and remembers what they have been promised. At a
cut it is copied with all that it holds, except that a Wire becomes None. So it
must take note of a request before sending it, and of an answer only in a Wire's
callback. It runs on the unix port too, and takes all its chance from the noise.
"""

from midge.compat import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

    from tools.flash.nor import Noise
    from tools.kit.rig import Rig


class Workload:
    segments = 16
    cuts_max = 0  # If this is set, it starts afresh after so many cuts.

    def settings(self) -> "dict[str, Any]":
        return {}

    def first_image(self, storage: str, noise: "Noise") -> bytes:
        """Return what the storage holds at the first start."""
        return b""

    def room(self, noise: "Noise") -> "tuple[int, int, int] | None":
        """Return the sessions, bytes of filters and retained topics that the next start loads."""
        return None

    def step(self, rig: "Rig", noise: "Noise") -> None:
        """Do a little. The rig may be a new one, after a cut, and its writes may be failing."""
        raise NotImplementedError

    def audit(self, rig: "Rig") -> None:
        """Assert that a broker which has just started keeps every promise."""
        raise NotImplementedError
