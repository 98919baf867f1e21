"""What only a real board has: Wi-Fi, a watchdog, interrupts. Each loads when it is asked for."""


def hostname(name: str) -> str:
    """Return a node's name as one DNS label."""
    return name.replace("_", "-").replace(".", "-")
