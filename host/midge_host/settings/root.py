"""The whole settings file."""

from typing import Any, Self

from pydantic import Field, model_validator

from midge.errors import MidgeError
from midge.settings import normalise
from midge_host.settings.access import User
from midge_host.settings.derived import Limits, Queue, Replay, Vpn
from midge_host.settings.fields import Name, Section, Size
from midge_host.settings.health import Web
from midge_host.settings.links import Downlink, Uplink
from midge_host.settings.listeners import Listener
from midge_host.settings.messaging import ZeroMQ
from midge_host.settings.upstreams import BRIDGE_ONLY, Upstream
from midge_host.settings.wifi import Wifi

_HOST_ONLY: dict[str, Any] = {
    "board": True,
    "web": True,
    "zeromq": True,
    "upstreams": {"__all__": BRIDGE_ONLY},
}


class Store(Section):
    path: str | None = Field(default=None, min_length=1)
    size: Size | None = None


class Settings(Section):
    name: Name | None = None
    board: str | None = None
    store: Store | None = None
    listeners: list[Listener] | None = None
    limits: Limits | None = None
    uplink: Uplink | None = None
    downlinks: list[Downlink] | None = None
    wifi: Wifi | None = None
    watchdog: int | None = None
    users: list[User] | None = None
    vpns: list[Vpn] | None = None
    messaging: bool | None = None
    queues: list[Queue] | None = None
    replay: Replay | None = None
    health: bool | None = None
    web: Web | None = None
    upstreams: list[Upstream] = Field(default_factory=list)
    zeromq: list[ZeroMQ] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        for key in ("web", "zeromq"):
            if self.board and getattr(self, key):
                raise ValueError(f"{key}: only a bridge has this; give it a file of its own")
        if self.board and not all(listener.is_plain for listener in self.listeners or ()):
            raise ValueError("listeners: only a bridge serves TLS and WebSocket")
        if (self.board or self.wifi) and (cause := self.why_upstreams_need_a_bridge()):
            raise ValueError(cause)
        self._check_as_a_node_would()
        return self

    def why_upstreams_need_a_bridge(self) -> str | None:
        for upstream in self.upstreams:
            for key in sorted(upstream.model_fields_set & BRIDGE_ONLY):
                return f"upstreams.{upstream.name}: only a bridge has {key}"
        return None

    def _check_as_a_node_would(self) -> None:
        """The links are left out, as a board's profile has yet to give them their pins."""
        secure = {"__all__": {"tls", "websocket"}}
        left_out: Any = _HOST_ONLY | {"uplink": True, "downlinks": True, "listeners": secure}
        try:
            given = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=left_out)
            normalise(given | {"role": "board" if self.board else "bridge"})
        except MidgeError as error:
            raise ValueError(str(error)) from None

    def for_broker(self) -> dict[str, Any]:
        """Return the plain dictionary that Broker takes. It holds the secrets in the clear."""
        core = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=_HOST_ONLY)
        if not self.upstreams:
            del core["upstreams"]
        if self.listeners:  # The core would serve a TLS listener in the clear.
            tables = zip(core["listeners"], self.listeners, strict=True)
            core["listeners"] = [table for table, listener in tables if listener.is_plain]
        return core
