"""The sections that come straight from the firmware's schema, which also checks their ranges."""

from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from midge.features.messaging.consumer import address_of
from midge.settings import SCHEMA
from midge_host.common.sizes import parse_size
from midge_host.settings.fields import Filter, Section, must
from midge_host.settings.messaging import Filters, QueueName

_Bytes = Annotated[int, BeforeValidator(lambda size: 0 if size == 0 else parse_size(size))]
_TYPES = {"number": int, "flag": bool, "list": list[Filter]}


def _derive(section: str, **stricter: Any) -> Any:
    rule = dict(SCHEMA[2:])[section]
    fields: dict[str, Any] = {}
    for key, (kind, *_) in (rule[1] if rule[0] == "list" else rule)[2:]:
        usual = _Bytes if key.endswith(("_bytes", "size", "quota")) else _TYPES.get(kind, str)
        fields[key] = stricter.get(key, usual) | None, None
    return create_model(section, __base__=Section, **fields)


_DeadQueue = Annotated[str, must(lambda name: not name or address_of(name.encode()))]

Limits: Any = _derive("limits")
Vpn: Any = _derive("vpns")
Queue: Any = _derive("queues", name=QueueName, dead=_DeadQueue)
Replay: Any = _derive("replay", filters=Filters)
