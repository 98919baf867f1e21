"""`midge doctor`: explains the usual failures, and changes nothing."""

import sys
from dataclasses import asdict, replace

import click

from midge_host.cli.client.display import plain, show, show_json
from midge_host.cli.client.options import Target, report_options
from midge_host.common.errors import Exit


@click.command()
@report_options
def command(as_json: bool, target: Target) -> None:
    """Find out why something does not work, and what to do.

    It knows about port permissions, a busy port, missing firmware, a wrong key, an unreachable
    upstream broker, a full backlog and lost messages. Given no node, it tries the one on this
    computer, and looks at the USB ports. The exit code is 7 if it finds a problem.

    \b
    Examples:
      midge doctor
      midge doctor --device /dev/ttyACM0
      midge doctor --host greenhouse.local --user admin
    """
    from midge_host.cli.client.diagnosis import diagnose, diagnose_this_computer
    from midge_host.cli.client.health_view import findings_view
    from midge_host.health.findings import is_well

    is_general = replace(target, timeout=Target.timeout) == Target()
    reached, findings = diagnose_this_computer(target) if is_general else diagnose(target)
    if as_json:
        listed = [asdict(finding) for finding in findings]
        show_json({"well": is_well(findings), "reached": reached, "findings": listed})
    else:
        show(*[plain(f"Heard from {', '.join(reached)}.")] * bool(reached), findings_view(findings))
    sys.exit(0 if is_well(findings) else Exit.UNWELL)
