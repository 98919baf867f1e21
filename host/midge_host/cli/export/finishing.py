"""What `midge pull` and `midge store export` do with their file once it is written."""

from collections.abc import Callable
from pathlib import Path

from midge_host.cli.export.chart import check_replaceable, write_chart
from midge_host.cli.export.dating import Dating, read_moment
from midge_host.cli.export.table import read_rows, rewrite_rows
from midge_host.common.errors import CommandError, Exit


class Finishing:
    def __init__(self, out: Path, is_csv: bool, ended: str | None, chart: Path | None) -> None:
        """Check the options now, before anything is collected."""
        self._out, self._is_csv, self._chart = out, is_csv, chart
        self._corrects = ended != "now"
        try:
            self._ended = read_moment(ended) if ended else None
        except ValueError as error:
            raise CommandError(f"--ended: {error}", Exit.USAGE) from None
        if chart:
            if chart.resolve() == out.resolve():
                raise CommandError("--chart and --out need different files", Exit.USAGE)
            check_replaceable(chart)

    def run(self, undated: int, remedy: str, say: Callable[[str], object]) -> None:
        """`undated` new rows have no time. `remedy` is the command that would date them."""
        out, is_csv = self._out, self._is_csv
        if self._ended:
            dating = Dating(read_rows(out, is_csv), self._ended, self._corrects)
            rewrite_rows(out, is_csv, dating.apply)
            text = f"dated {dating.count} rows from their uptime, and marked them as estimated"
            if dating.restarts:
                text += f"; {dating.restarts} restarts among them are taken to have lasted no time"
            say(text)
            undated = sum(not row.time for row in read_rows(out, is_csv))
        if undated:
            say(
                f"{undated} rows have no time, as their board lost power before it learnt the "
                f"time. To date them, say when the recording ended: {remedy} --ended now, or "
                '--ended "YYYY-MM-DD HH:MM"'
            )
        if self._chart:
            left_out = write_chart(read_rows(out, is_csv), self._chart)
            say(f"wrote {self._chart}" + f", without {left_out} undated rows" * bool(left_out))
