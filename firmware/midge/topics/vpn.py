"""How topics, names and filters are spelled inside a Message VPN.

In VPN farm, the router knows x as $vpn/farm/x. It knows $x as $vpn/farm$/$x, where the client's
wildcards do not reach. No client can name $vpn itself.
"""

LEVEL = b"$vpn"
_START = b"$vpn/"


def is_inside(text: bytes) -> bool:
    return text.startswith(_START)


def inward(name: str, text: bytes) -> bytes:
    """Return a topic, name or compiled filter as the router knows it. The name "" is no VPN."""
    if not name:
        return text
    exception = b"\xfe" if text[:1] == b"\xfe" else b""
    text = text[len(exception) :]
    if text == b"\xfd":  # A bare # would also match the hidden level itself.
        text = b"\xfc/\xfd"
    return exception + _START + name.encode() + (b"$/" if text[:1] == b"$" else b"/") + text


def outward(text: bytes) -> bytes:
    """Return one of the router's topics or names as the clients of its VPN know it."""
    return text.split(b"/", 2)[-1] if text.startswith(_START) else text


def name_in(text: bytes) -> str:
    """Return the name of the VPN that a topic or name is in, or ""."""
    return text.split(b"/", 2)[1].rstrip(b"$").decode() if text.startswith(_START) else ""


def root_of(text: bytes) -> bytes:
    """Return the hidden levels and the slash that follows them, or nothing outside a VPN."""
    return text[: text.find(b"/", len(_START)) + 1] if text.startswith(_START) else b""


def first_level(text: bytes) -> bytes:
    """Return the first level that is not hidden."""
    start = len(root_of(text))
    end = text.find(b"/", start)
    return text[start:] if end < 0 else text[start:end]
