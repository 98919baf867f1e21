"""A Mosquitto behind TLS that keeps its sessions, with the certificates that a board needs."""

from pathlib import Path
from typing import Any

import trustme

from tools.kit.processes import Mosquitto, free_port


class Cloud(Mosquitto):
    """It takes TLS at `address` and `tls_port`, and plain clients on loopback at `port`.

    It writes ca.pem, board.pem and board.key into folder. Both ends' certificates come from an
    intermediate authority, which ca.pem does not hold.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        *settings: str,
        address: str = "127.0.0.1",
        tls_port: int | None = None,
        key_type: trustme.KeyType = trustme.KeyType.ECDSA,
    ) -> None:
        self.tls_port = tls_port or free_port()
        self._name, self._key_type, self._own = name, key_type, folder / "broker.pem"
        root = trustme.CA(key_type=key_type)
        root.cert_pem.write_to_path(folder / "ca.pem")
        self._authority = root.create_child_ca(key_type=key_type)
        board = self._authority.issue_cert("board", key_type=key_type)
        (folder / "board.pem").write_bytes(b"".join(pem.bytes() for pem in board.cert_chain_pems))
        board.private_key_pem.write_to_path(folder / "board.key")
        self.certify()
        super().__init__(
            folder / "mosquitto",
            *("persistence true", f"listener {self.tls_port} {address}"),
            *(f"cafile {folder / 'ca.pem'}", f"certfile {self._own}", f"keyfile {self._own}"),
            *settings,
        )

    def certify(self, name: str = "", authority: trustme.CA | None = None, **dates: Any) -> None:
        """Give it a new certificate for its next start: by default, a right one."""
        issue = (authority or self._authority).issue_cert
        issued = issue(name or self._name, key_type=self._key_type, **dates)
        issued.private_key_and_cert_chain_pem.write_to_path(self._own)

    def restart(self) -> None:
        self.stop()
        self.start()
