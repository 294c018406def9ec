"""Collecting the rows that cannot be learnt, and reporting them all at once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from audex_jax.common import hosts
from audex_jax.common.errors import InputError
from audex_jax.common.files import write_whole, writing

REPORT_FILE = "bad_rows.txt"
MAX_ROWS_IN_MESSAGE = 10
ROWS_BESIDE_REPORT = 3  # that a message shows when the file lists them all

log = logging.getLogger(__name__)


@contextmanager
def noting_fault(origin: str, bad_rows: list[str]) -> Iterator[None]:
    """Add an `InputError` from the block to `bad_rows`, as one line that starts with `origin`."""
    try:
        yield
    except InputError as error:
        bad_rows.append(" ".join(f"{origin}: {error}".splitlines()))


def report_bad_rows(bad_rows: Sequence[str], num_rows: int, folder: Path, skip_bad: bool) -> None:
    """Raise an `InputError` that lists `bad_rows`, or with `skip_bad` log a warning.

    A long list, and any list of skipped rows, goes into a file in `folder`.
    """
    report = folder / REPORT_FILE
    if not bad_rows:
        if hosts.is_leader():
            report.unlink(missing_ok=True)
        return

    are_all_bad = len(bad_rows) == num_rows
    goes_on = skip_bad and not are_all_bad
    if len(bad_rows) <= MAX_ROWS_IN_MESSAGE and not goes_on:
        listing = "; ".join(bad_rows)
    else:
        _write_report(report, bad_rows)
        listing = f"{report} lists them, such as {'; '.join(bad_rows[:ROWS_BESIDE_REPORT])}"

    count = f"{len(bad_rows)} of {num_rows} rows cannot be learnt"
    if goes_on:
        log.warning("%s, and are left out: %s", count, listing)
    elif are_all_bad:
        raise InputError(f"{count}: {listing}")
    else:
        raise InputError(f"{count}; mend them, or give --skip-bad (skip_bad=True): {listing}")


def _write_report(report: Path, bad_rows: Sequence[str]) -> None:
    if not hosts.is_leader():
        return
    with writing(report):
        report.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"{line}\n" for line in bad_rows)
    write_whole(report, lines.encode(errors="backslashreplace"))
