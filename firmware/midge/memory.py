"""The allowance for what a node holds in RAM beyond a turn, and whose size a peer chooses."""


class Memory:
    def __init__(self, size: int) -> None:
        self.size = self.free = size  # bytes

    def take(self, count: int) -> bool:
        """Count so many bytes as held, if there is room for them."""
        if count > self.free:
            return False
        self.free -= count
        return True

    def give(self, count: int) -> None:
        self.free += count
