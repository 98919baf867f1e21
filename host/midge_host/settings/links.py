"""The [uplink] table and the [[downlinks]] list: how a node reaches its parent and children."""

from typing import Annotated, Literal

from pydantic import Field

from midge_host.settings.fields import Filter, Name, Port, Secret, Section, Size, WhenFull, must

UDP_PORT = 1884
_DISTINCT = must(
    lambda keys: len(set(keys.values())) == len(keys),
    "give each board its own key, or one could pose as another",
)

Key = Annotated[Secret, must(lambda key: len(key) >= 16, "use 16 or more random characters")]
Baud = Annotated[int, Field(ge=2400, le=12_000_000)]


class Console(Section):
    type: Literal["console"]
    baud: Baud | None = None
    ring: Annotated[int, Field(ge=128)] | None = None


class Uart(Section):
    type: Literal["uart"]
    # The board's profile has the defaults.
    id: Annotated[int, Field(ge=0)] | None = None
    tx: Annotated[int, Field(ge=0)] | None = None
    rx: Annotated[int, Field(ge=0)] | None = None
    baud: Baud = 115200


class Serial(Section):
    type: Literal["serial"]
    device: Annotated[str, Field(min_length=1)]
    baud: Baud = 115200


class UdpParent(Section):
    type: Literal["udp"]
    host: Annotated[str, Field(min_length=1)]
    port: Port = UDP_PORT
    key: Key


class UdpChildren(Section):
    type: Literal["udp"]
    host: Annotated[str, Field(min_length=1)] = "0.0.0.0"
    port: Port = UDP_PORT
    keys: Annotated[dict[Name, Key], Field(min_length=1), _DISTINCT]


Carrier = Annotated[Console | Uart | Serial | UdpParent, Field(discriminator="type")]
Downlink = Annotated[Uart | Serial | UdpChildren, Field(discriminator="type")]


class Uplink(Section):
    via: Annotated[list[Carrier], Field(min_length=1)]
    export: list[Filter] | None = None
    state: list[Filter] | None = None
    quota: Size | None = None
    when_full: WhenFull | None = None
