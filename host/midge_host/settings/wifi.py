"""[wifi]: the network that a board joins, the one that it offers, or both."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, model_validator

from midge_host.settings.fields import Secret, Section, must

_LENGTH_RULE = "a Wi-Fi password has 8 to 63 characters"
_COUNTRY = re.compile(r"[A-Za-z]{2}")
_SERVER = re.compile(r"[A-Za-z0-9.-]+(:[0-9]{1,5})?")


def _unless_unused(value: object, info: ValidationInfo) -> object:
    is_unused = not (info.context or {}).get("has_radio", True)
    return "never used" if is_unused and isinstance(value, dict) and "env" in value else value


Password = Annotated[
    Secret,
    BeforeValidator(_unless_unused),
    must(lambda text: 8 <= len(text.get_secret_value().encode()) <= 64, _LENGTH_RULE),
]
Country = Annotated[str, must(_COUNTRY.fullmatch, 'give two letters, such as "DE"')]
Server = Annotated[str, must(_SERVER.fullmatch, 'give a host, such as "pool.ntp.org"')]


class AccessPoint(Section):
    ssid: str
    password: Password


class Wifi(Section):
    ssid: str | None = None
    password: Password | None = None
    country: Annotated[Country, AfterValidator(str.upper)] | None = None
    ntp: Server | None = None
    access_point: AccessPoint | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not self.ssid and (self.password or self.ntp or not self.access_point):
            raise ValueError("add the ssid of the network to join")
        return self
