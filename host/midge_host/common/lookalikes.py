"""Characters that word processors and web pages put in place of the ones that were typed."""

import re
import unicodedata

_QUOTED = re.compile(r"""("[^"]*"|'[^']*'|#.*)""")


def lookalike_in(line: str) -> str:
    """Return advice on the first such character outside quotes and comments, or nothing."""
    for sign in _QUOTED.sub("", line.removeprefix("\ufeff")):
        kind, name = unicodedata.category(sign), unicodedata.name(sign, "").lower()
        if sign.isascii():
            continue
        if "quotation" in name or "prime" in name:
            return f'{sign} is a curly quote; type a straight one, "'
        if kind in ("Zs", "Cf"):
            return f"there is an invisible {name} (U+{ord(sign):04X}); retype the line"
        if kind == "Pd" or name == "minus sign":
            return f"{sign} is not a plain minus; type -"
    return ""
