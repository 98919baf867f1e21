"""The power-cut sweep: runs of cuts.py over every workload and kind of storage, in parallel."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import click

from midge_host.sim import runtimes
from tools.flash.cuts import all_workloads
from tools.kit.processes import board_build
from tools.kit.rig import STORAGES, UNDER_LITTLEFS

_ROOT = Path(__file__).parents[2]
_RUN_CUTS_MIN = 700  # Enough to go round the store several times.
_RUN_CUTS_MAX = 5000


@dataclass(frozen=True)
class Job:
    workload: str
    storage: str
    seed: int
    cuts: int
    first: int = 0

    def run(self) -> str:
        """Return what went wrong, or nothing."""
        path = [_ROOT]
        if self.storage in UNDER_LITTLEFS:  # These run the build that goes onto a board.
            path.insert(0, board_build())
            command = [str(runtimes.micropython()), "-X", "heapsize=256M"]
        else:
            command = [sys.executable]
        command += ["-m", "tools.flash.cuts", self.workload, self.storage]
        command += map(str, (self.seed, self.cuts, self.first))
        environment = runtimes.micropython_environment(*path)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=_ROOT)
        return f"{done.stderr}{done.stdout}exit code {done.returncode}" if done.returncode else ""


def plan(cuts: int, workloads: list[str], storages: list[str], seed: int) -> list[Job]:
    """Share the cuts out so that even a short sweep meets every workload and storage."""
    length = min(cuts, _RUN_CUTS_MAX, max(_RUN_CUTS_MIN, cuts // 200))
    jobs = (
        Job(workload, storages[(place + lap + lap // 4) % len(storages)], seed + lap, length)
        for lap in count()
        for place, workload in enumerate(workloads)
    )
    return list(islice(jobs, -(-cuts // length)))


@click.command()
@click.option("--cuts", default=10_000, type=click.IntRange(1), show_default=True)
@click.option("--workload", multiple=True, type=click.Choice(sorted(all_workloads())))
@click.option("--storage", multiple=True, type=click.Choice(STORAGES))
@click.option("--seed", default=0, help="The first seed.")
@click.option("--only", type=int, help="Audit only the cut with this number, in the first run.")
@click.option("--jobs", default=os.cpu_count(), type=int, help="Runs at a time.")
def main(
    cuts: int, workload: list[str], storage: list[str], seed: int, only: int | None, jobs: int
) -> None:
    """Cut the power at every flash operation, and check that nothing promised is lost."""
    runs = plan(cuts, workload or sorted(all_workloads()), storage or list(STORAGES), seed)
    if only is not None:
        runs = [Job(runs[0].workload, runs[0].storage, seed, only + 1, only)]
    runtimes.micropython()  # Obtained once, before the threads want it.
    failed = 0
    with ThreadPoolExecutor(jobs) as pool:
        for job, failure in zip(runs, pool.map(Job.run, runs), strict=True):
            click.echo(f"{job.workload} on {job.storage}, seed {job.seed}: {failure or 'kept'}")
            failed += bool(failure)
    if failed:
        raise click.ClickException(f"{failed} of {len(runs)} runs broke a promise")
    click.echo(f"Every promise was kept through {sum(j.cuts - j.first for j in runs):,} cuts.")


if __name__ == "__main__":
    main()
