"""The Pico W's firmware with lwIP compiled for other pools: what an edited image must match."""

import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

from midge_host.common.paths import CACHE
from tools.pico import install


def compile_with(pools, folder):
    """Return the stock program as last linked, and the same with these pools compiled in."""
    install.firmware("pico-w")
    source = CACHE / "micropython-1.25-pico-w-build"
    build, recipe = source / "build", source / "build/CMakeFiles/firmware.dir"
    options = {
        "MEMP_NUM_TCP_PCB": pools.connections,
        "MEMP_NUM_TCP_SEG": pools.segments,
        "PBUF_POOL_SIZE": pools.receive_buffers,
        "ARP_TABLE_SIZE": pools.arp_entries,
        "MEM_SIZE": pools.send_bytes,
        # MicroPython sets these three only if it also sets MEM_SIZE.
        "TCP_MSS": 800,
        "TCP_WND": 6400,
        "TCP_SND_BUF": 6400,
    }
    with FileLock(f"{source}.lock"):
        command = []
        for word in shlex.split((recipe / "link.txt").read_text()):
            is_lwip = word.endswith(".c.o") and "lwip" in word and "/ppp/" not in word
            file = word.removeprefix("CMakeFiles/firmware.dir").removesuffix(".o")
            command += ["-xc", file, "-xnone"] if is_lwip else [word]
        for line in (recipe / "flags.make").read_text().splitlines():
            if line.startswith("C_"):
                command += shlex.split(line.partition(" = ")[2])
        command += [f"-D{name}={value}" for name, value in options.items()]
        elf, program = Path(folder, "firmware.elf"), Path(folder, "firmware.bin")
        command[command.index("-o") + 1] = elf
        subprocess.run([*command, f"-Wl,-Map={elf}.map"], cwd=build, check=True)
        subprocess.run(["arm-none-eabi-objcopy", "-Obinary", elf, program], check=True)
        return (build / "firmware.bin").read_bytes(), program.read_bytes()
