"""[[users]]. The firmware checks that they agree with the VPNs and the listeners."""

from typing import Annotated

from pydantic import Field, SecretStr, field_validator

from midge.features.access.password import Password
from midge_host.settings.fields import Filter, Name, Secret, Section


class User(Section):
    name: str = Field(min_length=1, max_length=64)
    password: Secret | None = None
    admin: bool | None = None
    vpn: Name | None = None
    publish: list[Filter] | None = None
    subscribe: list[Filter] | None = None
    client_ids: list[Annotated[str, Field(min_length=1)]] | None = None

    @field_validator("password")
    @classmethod
    def _check_hash(cls, password: SecretStr) -> SecretStr:
        try:
            Password(password.get_secret_value())
        except ValueError:
            raise ValueError("write its hash here, which `midge passwd` makes") from None
        return password
