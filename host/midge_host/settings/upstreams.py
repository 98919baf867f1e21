"""[[upstreams]]: the brokers that a bridge carries events to and commands from."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from midge_host.settings.fields import Filter, LocalPath, Name, Secret, Section, Size, WhenFull

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


@dataclass(frozen=True)
class Address:
    """A broker's URL, taken apart. It prints without its credentials."""

    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: object) -> "Address":
        advice = "write it as mqtt://HOST:PORT, or with mqtts://, ws:// or wss://"
        try:
            parts = urlsplit(str(url))
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            (parts.hostname or "").encode("idna")
        except (KeyError, ValueError):
            raise ValueError(advice) from None
        if not parts.hostname or parts.scheme not in _DEFAULT_PORTS:
            raise ValueError(advice)
        path = parts.path + (f"?{parts.query}" if parts.query else "")
        if parts.fragment or (parts.scheme.startswith("mqtt") and path not in ("", "/")):
            raise ValueError(advice)
        username, password = (text and unquote(text) for text in (parts.username, parts.password))
        return cls(parts.scheme, parts.hostname, port, path, username, password)

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def _check_prefix(prefix: str) -> str:
    if prefix.startswith("$") or any(sign in prefix for sign in "+#\0"):
        raise ValueError('give plain topic levels, such as "site/north"')
    return prefix if prefix.endswith("/") or not prefix else prefix + "/"


Url = Annotated[Address, PlainValidator(Address.parse)]
Prefix = Annotated[str, AfterValidator(_check_prefix)]


class Upstream(Section):
    name: Name = "upstream"  # The spool has this name, so the address can change without loss.
    url: Url
    fallbacks: list[Url] = Field(default_factory=list)
    protocol: Literal["5", "3.1.1"] | None = None  # None tries 5 first
    client_id: str | None = Field(None, min_length=1, max_length=200)
    keepalive: int = Field(30, ge=1, le=65535)

    username: str | None = None
    password: Secret | None = None
    ca_file: LocalPath | None = None
    cert_file: LocalPath | None = None
    key_file: LocalPath | None = None

    export: list[Filter] = Field(["#"])
    imports: list[Filter] = Field(default_factory=list, alias="import")
    follow_subscriptions: bool = True  # False: only what `import` names comes down
    prefix: Prefix = ""
    presence: bool = True
    cbor: list[Filter] = Field(default_factory=list)
    preset: Literal["home-assistant"] | None = None
    history_prefix: Prefix = Field("history/", min_length=1)
    history_after: int = Field(60, ge=5)  # seconds

    window: int = Field(100, ge=1, le=1000)
    quota: Size | None = None
    when_full: WhenFull = "skip"

    @property
    def addresses(self) -> list[Address]:
        return [self.url, *self.fallbacks]

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.password and not (self.username or self.url.username):
            raise ValueError("a password needs a username")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if (self.ca_file or self.cert_file) and not self.url.uses_tls:
            raise ValueError("certificates need a url that starts with mqtts:// or wss://")
        if self.url.uses_tls and not all(address.uses_tls for address in self.fallbacks):
            raise ValueError("url uses TLS, so every fallback must too")
        return self
