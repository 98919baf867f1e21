"""[wifi]: the network that a board joins, the one that it offers, or both."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from midge_host.settings.fields import Secret, Section


def _check_password(password: SecretStr) -> SecretStr:
    if not 8 <= len(password.get_secret_value().encode()) <= 64:
        raise ValueError("a Wi-Fi password has 8 to 63 characters")
    return password


def _check_country(country: str) -> str:
    if not (len(country) == 2 and country.isascii() and country.isalpha()):
        raise ValueError('give two letters, such as "DE"')
    return country.upper()


def _check_server(server: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.-]+(:[0-9]{1,5})?", server):
        raise ValueError('give a host, such as "pool.ntp.org"')
    return server


Password = Annotated[Secret, AfterValidator(_check_password)]


class AccessPoint(Section):
    ssid: str
    password: Password


class Wifi(Section):
    ssid: str | None = None
    password: Password | None = None
    country: Annotated[str, AfterValidator(_check_country)] | None = None
    ntp: Annotated[str, AfterValidator(_check_server)] | None = None
    access_point: AccessPoint | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not self.ssid and (self.password or self.ntp or not self.access_point):
            raise ValueError("add the ssid of the network to join")
        return self
