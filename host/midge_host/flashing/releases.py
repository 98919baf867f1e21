"""The official MicroPython builds that `midge flash` downloads, and which of them it may edit."""

from dataclasses import dataclass

from midge_host.common.boards import Board

DOWNLOADS = "https://micropython.org/resources/firmware"
SUFFIXES = {"rp2": "uf2", "esp32": "bin"}

_NEWEST = "1.29.0", "2026-08-24"
_OLDEST = (1, 25)
_OLDEST_FOR_CHIP = {"esp32s3": (1, 26, 1)}
# The S3's standard build finds quad PSRAM by itself. The C3 cannot have any.
_PSRAM_VARIANTS = {"esp32": "SPIRAM", "esp32s3": "SPIRAM_OCT"}


@dataclass(frozen=True)
class Release:
    build: str  # as sys.implementation._build has it
    version: str
    date: str
    sha256: str | None = None  # Only a file that has booted with Midge frozen in has one.

    @property
    def banner(self) -> str:
        """How sys.version ends. A build of one's own has another date."""
        return f"MicroPython v{self.version} on {self.date}"

    def url(self, board: Board) -> str:
        name = f"{self.build}-{self.date.replace('-', '')}-v{self.version}"
        return f"{DOWNLOADS}/{name}.{SUFFIXES[board.port]}"


# docs/freezing.md says what a release must have been through before it is listed here.
BOOTED = (
    Release(
        *("RPI_PICO", "1.27.0", "2025-12-09"),
        "7942ec963839ecd827887393020e73e6355647a79bc8737bbed7a1ed77145ce9",
    ),
    Release(
        *("RPI_PICO_W", "1.28.0", "2026-04-06"),
        "a0210c9c8a085391cb66f530c298a5a4fb804a9d072289254c24df5fdf210f7a",
    ),
    Release(
        *("ESP32_GENERIC", "1.27.0", "2025-12-09"),
        "aa4be80ec695911ba0f13f7558e559ce540f90efbf40c23b853ca49162136b9f",
    ),
    Release(
        *("ESP32_GENERIC_C3", "1.27.0", "2025-12-09"),
        "41388c500efaed40ca912e4917421f3fc44a99b708dcb4f68f0892df0425ecf4",
    ),
)


def release_for(board: Board, psram: bool = False) -> Release:
    """Return the release that has been booted with Midge frozen in, or else the newest."""
    build = board.firmware.build
    if psram:
        build += f"-{_PSRAM_VARIANTS[board.chip]}"
    return next((each for each in BOOTED if each.build == build), Release(build, *_NEWEST))


def has_been_booted(sha256: str) -> bool:
    return any(each.sha256 == sha256 for each in BOOTED)


def has_psram_build(board: Board) -> bool:
    return board.chip in _PSRAM_VARIANTS


def oldest(board: Board) -> tuple[int, ...]:
    return _OLDEST_FOR_CHIP.get(board.chip, _OLDEST)
