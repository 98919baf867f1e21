"""Sizes in bytes, as people write them in settings and on the command line."""

import re

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def parse_size(value: object) -> int:
    """Read 4096, "512k", "2 MiB" or "1.5G". A k is 1024 bytes."""
    parts = re.fullmatch(r"(\d+|\d+\.\d+(?= *[kmg])) *(?:([kmg])i?)?b?", str(value).strip().lower())
    if not parts or not (size := int(float(parts[1]) * _UNITS[parts[2] or ""])):
        raise ValueError('give a size in bytes, such as 65536, "512k" or "2M"')
    return size
