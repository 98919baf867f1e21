"""What `midge doctor` does: reach a node and judge its report, or say why it cannot be reached."""

import os

from midge_host.cli.client.cable import PortBusy, Silent
from midge_host.cli.client.options import Target
from midge_host.cli.client.reports import ask
from midge_host.common.errors import CommandError, Exit
from midge_host.flashing.ports import usb_ports
from midge_host.health import serial_checks
from midge_host.health.findings import Finding, examine
from midge_host.health.report import is_silent

_REMEDIES: dict[int, str] = {
    Exit.DENIED: "The users and their rights are in the node's midge.toml.",
    Exit.UNREACHABLE: "A board listens on the network only if its settings have [[listeners]].",
}


def diagnose(target: Target) -> tuple[list[str], list[Finding]]:
    """Return the names of the nodes that were heard from, and the findings."""
    try:
        with target.connect() as connection:
            reports = ask(connection)
    except CommandError as error:
        return [], [_explain(target, error)]
    return [report["name"] for report in reports if not is_silent(report)], examine(reports)


def _explain(target: Target, error: CommandError) -> Finding:
    device = target.device
    if device and isinstance(error, Silent):
        return serial_checks.explain_silence(device, target.baud)
    if device and isinstance(error, PortBusy):
        return serial_checks.explain_busy(device)
    if device and error.message.startswith(f"{device}: "):
        return serial_checks.explain_unopened(device, error.message.removeprefix(f"{device}: "))
    text, _, remedy = error.message.partition("; ")
    remedy = remedy[:1].upper() + remedy[1:] + "." if remedy else _REMEDIES.get(error.exit_code, "")
    return Finding("problem", device or target.node or target.host or "this computer", text, remedy)


def diagnose_this_computer(target: Target) -> tuple[list[str], list[Finding]]:
    """Ports are only looked at: opening one may reset a device that is no board of ours."""
    reached, findings = diagnose(target)
    devices = usb_ports()
    for device, holders in serial_checks.holders(devices).items():
        if os.name == "posix" and not os.access(device, os.R_OK | os.W_OK):
            findings.append(serial_checks.explain_forbidden(device))
        elif not holders:
            remedy = f"If it is a board, try `midge doctor --device {device}`."
            findings.append(Finding("warning", device, "nothing is using this port", remedy))
        elif not any(holder.startswith("midge ") for holder in holders):
            findings.append(serial_checks.explain_busy(device))
    return reached, findings
