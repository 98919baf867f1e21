"""[[upstreams]]: the brokers that a node carries events to and commands from.

The firmware checks these settings against each other, and has the defaults of those that it knows.
"""

from typing import Annotated, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from midge.settings import Address
from midge_host.settings.fields import (
    Filter,
    LocalPath,
    Name,
    Secret,
    Section,
    Size,
    WhenFull,
    must,
)

BRIDGE_ONLY = {"cbor"}

Url = Annotated[
    Address, PlainValidator(lambda url: Address(str(url))), PlainSerializer(lambda each: each.url)
]
_LEVELS = 'give plain topic levels, such as "site/north"'
Prefix = Annotated[str, must(lambda text: not set(text) & set("+#\0"), _LEVELS)]


class Rewrite(Section):
    local: Prefix
    remote: Prefix


class Upstream(Section):
    name: Name = "upstream"  # The spool has this name, so the address can change without loss.
    url: Url
    fallbacks: list[Url] = Field(default_factory=list)
    protocol: Literal["5", "3.1.1"] | None = None  # None tries 5 first
    client_id: str | None = None
    keepalive: int | None = None

    username: str | None = None
    password: Secret | None = None
    ca_file: LocalPath | None = None
    cert_file: LocalPath | None = None
    key_file: LocalPath | None = None

    export: list[Filter] | None = None
    imports: list[Filter] | None = Field(None, alias="import")
    follow_subscriptions: bool | None = None  # False: only what `import` names comes down
    prefix: Annotated[Prefix, must(lambda text: text[:1] != "$", _LEVELS)] | None = None
    rewrite: list[Rewrite] | None = None
    presence: bool | None = None

    window: int | None = None
    drain_rate: int | None = None
    quota: Size | None = None
    when_full: WhenFull | None = None

    preset: Literal["home-assistant"] | None = None
    state: list[Filter] | None = None  # for the preset, besides what is retained
    history_prefix: Prefix | None = None
    history_after: int | None = None  # seconds

    cbor: list[Filter] = Field(default_factory=list)

    @property
    def addresses(self) -> list[Address]:
        return [self.url, *self.fallbacks]
