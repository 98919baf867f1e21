"""[limits]: the names come from the firmware's own table, so the two cannot drift apart."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from midge.limits import Limits
from midge_host.common.sizes import parse_size
from midge_host.settings.fields import Section, Size


def _kind(name: str, default: int) -> Any:
    if name == "burst_bytes":  # 0 turns the fast path off
        return Annotated[int, BeforeValidator(lambda size: 0 if size == 0 else parse_size(size))]
    if name.endswith("_bytes"):
        return Size
    most = 100 if name.endswith("_percent") else None
    return Annotated[int, Field(ge=min(default, 1), le=most)]


_FIELDS: dict[str, Any] = {
    name: (_kind(name, default) | None, None)
    for name, default in vars(Limits).items()
    if type(default) is int and not name.startswith("_")
}
LimitsSection = create_model("LimitsSection", __base__=Section, **_FIELDS)
