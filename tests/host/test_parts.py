"""What an image can do without must be what the settings never load."""

import pytest

from midge_host.build import firmware, parts
from tools.kit.processes import run_micropython

SOURCES = {
    "midge.broker": b"from midge import shared\nload('midge.io.tcp')\nload('midge.mesh.uplink')",
    "midge.shared": b"",
    "midge.for_applications": b"import midge.helper",
    "midge.helper": b"",
    "midge.io.tcp": b"from midge import both, helper, shared\ndef f(): import midge.late",
    "midge.late": b"",
    "midge.both": b"",
    "midge.mesh.uplink": b"from midge.both import thing",
}


def test_a_module_is_spare_only_once_every_part_that_needs_it_is():
    first, second = parts.spare_files(SOURCES, ["sockets", "uplink"])
    assert first == {"midge/io/tcp.py", "midge/late.py"}
    assert second - first == {"midge/mesh/uplink.py", "midge/both.py"}


def test_every_entry_is_a_module():
    assert {entry for part in parts.PARTS.values() for entry in part} <= {
        *firmware.sources("midge")
    }


def test_an_entry_stays_if_a_module_that_stays_imports_it_at_once():
    sources = SOURCES | {"midge.shared": b"from midge.io import tcp"}
    assert parts.spare_files(sources, ["sockets"]) == [set()]


@pytest.mark.parametrize(
    "settings", [{"uplink": {"via": []}, "health": True}, {"queues": [{"name": "jobs"}]}]
)
def test_a_broker_runs_without_the_parts_that_its_settings_leave_unused(tmp_path, settings):
    spare = firmware.spare_modules(parts.unused("rp2", False, settings))[-1]
    assert "midge/io/tcp.py" in spare
    for path, code in firmware.compiled_modules("", "midge").items():
        if path not in spare:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).with_suffix(".mpy").write_bytes(code)
    script = f"""
        import sys
        sys.path[:] = ["{tmp_path}", ".frozen"]
        from midge import Broker
        broker = Broker({settings | {"store": {"path": f"{tmp_path}/store", "size": 65536}}})
        broker.subscribe("door", lambda message: print(message.payload))
        broker.publish("door", "open")
        broker.poll()
    """
    assert run_micropython(script) == "b'open'"
