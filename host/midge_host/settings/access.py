"""[[users]] and [[vpns]]."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from midge.features.access.password import Password
from midge_host.settings.fields import Filter, Name, Secret, Section, Size
from midge_host.settings.listeners import Listener

_Count = Annotated[int, Field(ge=0)]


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name == "anonymous":
            if self.model_fields_set - {"name", "publish", "subscribe"}:
                raise ValueError("anonymous holds only publish and subscribe rules")
        elif self.name.startswith("$"):
            raise ValueError("choose a name that does not start with $")
        elif not self.password:
            raise ValueError("add a password, which `midge passwd` makes")
        if self.admin and self.vpn:
            raise ValueError("an admin is in no VPN; remove admin or vpn")
        return self


class Vpn(Section):
    name: Name
    size: Size | None = None
    retained: _Count | None = None
    subscriptions: _Count | None = None
    sessions: _Count | None = None


def check_access(users: Sequence[User], vpns: Sequence[Vpn], listeners: Sequence[Listener]) -> None:
    """Raise ValueError unless the three sections agree."""
    for section, entries in (("users", users), ("vpns", vpns)):
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError(f"give each of the [[{section}]] a name of its own")
    named = {user.vpn for user in users} | {listener.vpn for listener in listeners}
    for name in named - {vpn.name for vpn in vpns} - {None}:
        raise ValueError(f'there is no VPN called {name}; add [[vpns]] with name = "{name}"')
    for listener in listeners:
        if not (users or listener.anonymous or listener.is_loopback):
            raise ValueError(
                f"the listener on {listener.host} is open to the network; "
                "add users, or set anonymous = true"
            )
