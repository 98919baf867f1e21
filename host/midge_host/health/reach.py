"""Works out which boards the bridge can reach, and which board is at fault for the others."""

from collections import deque

from midge_host.health.report import DOWNLINK, Report, is_silent


def find_cuts(reports: list[Report]) -> dict[str, str]:
    """For each board that is out of reach, return the board at which the way to it ends.

    The first report is the root's. A board that is at fault itself gets its own name.
    """
    by_name = {report["name"]: report for report in reports}
    cut_at: dict[str, str] = {}  # It is empty for a node within reach.
    # Working links go first, since a board that has moved is still listed by its old parent.
    waiting = deque([(reports[0]["name"], "")])
    while waiting:
        name, cut = waiting.popleft()
        if name in cut_at:
            continue
        report = by_name.get(name)
        is_quiet = report is not None and is_silent(report)
        cut_at[name] = cut or (name if is_quiet else "")
        for link in report["links"] if report else []:
            child = by_name.get(link["name"])
            if link["kind"] != DOWNLINK:
                continue
            # A parent that only stopped reporting may still pass its children's reports on.
            if not cut and (child and not is_silent(child) if is_quiet else link["up"]):
                waiting.appendleft((link["name"], ""))
            else:
                waiting.append((link["name"], cut_at[name] or link["name"]))
    strays = {name: name for name, report in by_name.items() if is_silent(report)}
    return {name: cut for name, cut in (strays | cut_at).items() if cut}


def describe_cut(name: str, cut_at: str) -> str:
    if name == cut_at:
        return f"{name!r} stopped answering"
    return f"{name!r} is out of reach behind {cut_at!r}"
