"""[[listeners]]: where a node accepts MQTT clients."""

from typing import Self

from pydantic import model_validator

from midge_host.settings.fields import LocalPath, Name, Port, Section


class Tls(Section):
    certificate: LocalPath  # PEM, with any intermediates
    key: LocalPath
    client_ca: LocalPath | None = None  # If set, clients need a certificate that it signed.


class Listener(Section):
    host: str = "127.0.0.1"
    port: Port = 1883
    anonymous: bool | None = None
    vpn: Name | None = None
    # Only on a bridge:
    tls: Tls | None = None
    websocket: bool | None = None
    origins: list[str] | None = None

    @model_validator(mode="after")
    def _check_origins(self) -> Self:
        if self.origins is not None and not self.websocket:
            raise ValueError("origins is for web pages; add websocket = true")
        return self

    @property
    def is_plain(self) -> bool:
        """Whether the core can serve it by itself."""
        return not (self.tls or self.websocket)
