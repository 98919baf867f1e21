"""Stand-ins for a board without MicroPython: an ESP32's serial loader, images and their server."""

import hashlib
import http.server
import socketserver
import struct
import threading
import zlib
from contextlib import contextmanager
from functools import reduce
from operator import xor

CHIP_IDS = {"esp32": 0, "esp32s3": 9, "esp32c3": 5}
BOOTLOADER_AT = {"esp32": 0x1000, "esp32s3": 0, "esp32c3": 0}
UF2_FAMILIES = {"rp2040": 0xE48BFF56, "absolute": 0xE48BFF57, "rp2350": 0xE48BFF59}
PSRAM_FUSES = {
    ("esp32", "quad"): {0x3FF5A00C: 7 << 9},  # the package of a D0WDR2
    ("esp32s3", "quad"): {0x60007054: 2 << 3},  # 2 MB
    ("esp32s3", "octal"): {0x60007054: 1 << 3},  # 8 MB
}


def uf2(program, family="rp2040"):
    if program.startswith(b"UF2\n"):
        return program
    pages = [program[at : at + 256] for at in range(0, len(program), 256)]
    return b"".join(
        b"UF2\nWQ]\x9e"
        + struct.pack("<6I", 0x2000, 0x10000000 + 256 * n, 256, n, len(pages), UF2_FAMILIES[family])
        + page.ljust(476, b"\0")
        + b"0o\xb1\n"
        for n, page in enumerate(pages)
    )


def esp_program(chip, code):
    image = struct.pack("<BB10xH9xBII", 0xE9, 1, CHIP_IDS[chip], 1, 0x40080000, len(code)) + code
    image += bytes(15 - len(image) % 16) + bytes([reduce(xor, code, 0xEF)])
    return image + hashlib.sha256(image).digest()


def esp_firmware(chip):
    """A bootloader, partition table and application, laid out as MicroPython's build does."""
    partitions = (1, 2, 0x9000, 0x6000, b"nvs"), (0, 0, 0x10000, 0x1F0000, b"factory")
    table = b"".join(struct.pack("<2sBBII16s4x", b"\xaaP", *each) for each in partitions)
    table += b"\xeb\xeb".ljust(16, b"\xff") + hashlib.md5(table).digest()
    flash = b"\xff" * BOOTLOADER_AT[chip] + esp_program(chip, b"boot" * 99)
    flash = (flash.ljust(0x8000, b"\xff") + table).ljust(0x10000, b"\xff")
    return flash[BOOTLOADER_AT[chip] :] + esp_program(chip, bytes(range(256)) * 80)


@contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def download_site(answers):
    """Yield a URL that serves answers, which maps a path to its body and its claimed length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in answers:
                return self.send_error(404)
            body, length = answers[self.path]
            self.send_response(200)
            if length:
                self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with _serving(http.server.HTTPServer(("127.0.0.1", 0), Handler)) as port:
        yield f"http://127.0.0.1:{port}"


class EspLoader:
    """A chip in download mode: its ROM, and then the stub that esptool sends.

    A request is a SLIP frame of 0, command, length, checksum and data. An answer has 1, command,
    length, value, data and status.
    """

    def __init__(self, chip, flash, psram=None, flash_mib=4):
        self.chip = chip
        self.flash = bytearray(flash.ljust(4 << 20, b"\xff"))
        spi, data = (0x3FF42000, 0x80) if chip == "esp32" else (0x60002000, 0x58)
        self._fixed = {
            0x40001000: 0x00F01D83,  # by which a classic ESP32 is known
            0x3FF40014 if chip == "esp32" else 0x60000014: 347,  # the UART's divider at 40 MHz
            spi + data: 0x1340EF + (flash_mib.bit_length() << 16),  # the flash chip's identity
        } | PSRAM_FUSES.get((chip, psram), {})

    @contextmanager
    def serving(self):
        loader = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                loader._converse(self.request)

        with _serving(socketserver.TCPServer(("127.0.0.1", 0), Handler)) as port:
            yield f"socket://127.0.0.1:{port}"

    def _converse(self, connection):
        self._is_stub, pending = False, b""
        while received := connection.recv(65536):
            *frames, pending = (pending + received).split(b"\xc0")
            for frame in frames:
                frame = frame.replace(b"\xdb\xdc", b"\xc0").replace(b"\xdb\xdd", b"\xdb")
                if len(frame) >= 8 and frame[0] == 0:
                    connection.sendall(b"".join(map(_slip, self._obey(frame[1], frame[8:]))))

    def _obey(self, command, data):
        def answer(body=b"", value=0, status=b"\0\0"):
            body += status if self._is_stub else status + b"\0\0"
            return struct.pack("<BBHI", 1, command, len(body), value) + body

        words = struct.unpack("<4I", data[:16].ljust(16, b"\0"))
        match command:
            case 0x08:  # SYNC
                return [answer(value=0x20120707)] * 8
            case 0x0A:  # READ_REG
                return [answer(value=self._fixed.get(words[0], 0))]
            case 0x14 if self.chip != "esp32":  # GET_SECURITY_INFO
                return [answer(struct.pack("<12xII", CHIP_IDS[self.chip], 0))]
            case 0x06:  # MEM_END starts the stub.
                reply, self._is_stub = answer(), True
                return [reply, b"OHAI"]
            case 0x10 if self._is_stub:  # FLASH_DEFL_BEGIN
                size, _, _, self._at = words
                self._inflate = zlib.decompressobj().decompress
                self._erase(self._at & ~0xFFF, self._at + size + 0xFFF & ~0xFFF)
            case 0x11 if self._is_stub:  # FLASH_DEFL_DATA
                for byte in self._inflate(data[16:]):
                    self.flash[self._at] &= byte
                    self._at += 1
            case 0x13 if self._is_stub:  # SPI_FLASH_MD5
                return [answer(hashlib.md5(self.flash[words[0] : words[0] + words[1]]).digest())]
            case 0xD0 if self._is_stub:  # ERASE_FLASH
                self._erase(0, len(self.flash))
            case 0xD2 if self._is_stub:  # READ_FLASH
                start, size, step, _ = words
                read = bytes(self.flash[start : start + size])
                pieces = [read[at : at + step] for at in range(0, size, step)]
                return [answer(), *pieces, hashlib.md5(read).digest()]
            case 0x02 if words[0] == 0:  # an empty FLASH_BEGIN, before leaving
                pass
            case 0x04 | 0x05 | 0x07 | 0x09 | 0x0B | 0x0D | 0x0F | 0x12:  # These leave flash alone.
                pass
            case _:
                return [answer(status=b"\x01\x05")]
        return [answer()]

    def _erase(self, start, end):
        self.flash[start:end] = b"\xff" * (end - start)


def _slip(frame):
    return b"\xc0" + frame.replace(b"\xdb", b"\xdb\xdd").replace(b"\xc0", b"\xdb\xdc") + b"\xc0"
