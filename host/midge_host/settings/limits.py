"""[limits]: the names and their ranges are the firmware's own."""

from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from midge.limits import Limits
from midge_host.common.sizes import parse_size
from midge_host.settings.fields import Section

_Bytes = Annotated[int, BeforeValidator(lambda size: 0 if size == 0 else parse_size(size))]
_FIELDS: dict[str, Any] = {
    name: (_Bytes | None if name.endswith("_bytes") else int | None, None)
    for name, default in vars(Limits).items()
    if type(default) is int and not name.startswith("_")
}
LimitsSection = create_model("LimitsSection", __base__=Section, **_FIELDS)
