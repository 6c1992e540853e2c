"""How well the presets' fit predicts timings that it has not seen.

It leaves out a fifth of the shapes at a time, and then each source. `calibrate presets` fits the
rest, and the rows that were left out are priced with that fit.
"""

import argparse
import csv
import os
import statistics
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tool import CommandError, Tool

FOLDS = 5
Row = dict[str, str]
Tables = dict[str, list[Row]]


def read_tables(folder: Path) -> Tables:
    tables = {}
    for path in sorted(folder.glob("*.csv")):
        with path.open(newline="") as file:
            tables[path.name] = list(csv.DictReader(file))
    return tables


def fold_of(row: Row) -> int:
    """A shape is left out of every GPU and source at once."""
    shape = [
        value
        for key, value in row.items()
        if key not in ("gpu", "dtype", "link", "time_us", "source")
    ]
    return zlib.crc32(",".join(shape).encode()) % FOLDS


def source_of(row: Row) -> str:
    """Tags that start alike are of one group of people and its machines."""
    return row["source"].split("-")[0]


def write_tables(tables: Tables, keep: Callable[[Row], bool], folder: Path) -> list[Path]:
    paths = []
    for name, rows in tables.items():
        kept = [row for row in rows if keep(row)]
        if not kept:
            continue
        paths.append(folder / name)
        with paths[-1].open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(kept)
    return paths


def errors_without(binary: Path, tables: Tables, is_left_out: Callable[[Row], bool]) -> list[Any]:
    """The errors of each kind of timing, in the rows that the fit has not seen."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tool = Tool(binary, folder)
        seen = write_tables(tables, lambda row: not is_left_out(row), folder)
        tool("calibrate", "presets", *seen, "-o", "kernel_fit.json")
        unseen = write_tables(tables, is_left_out, folder)
        os.environ["TP_PLAN_FITS"] = name
        try:
            report = tool("calibrate", "presets", *unseen, "-o", "unused.json")
        except CommandError as error:
            if "no timing applies" not in str(error):
                raise
            return []
        finally:
            del os.environ["TP_PLAN_FITS"]
    return [error for error in report["errors"] if error["subject"] == "all"]


def line(name: str, kind: str, parts: list[Any]) -> str:
    """Several parts give the median of their medians, each counted by its rows."""
    cells = []
    for size in ("all", "large"):
        errors = [
            part[size]["before"] for part in parts if part[size] for _ in range(part[size]["rows"])
        ]
        cells.append(f"{len(errors):7} {statistics.median(errors):6.1%}" if errors else " " * 14)
    return f"{name:14} {kind:18} {'  '.join(cells)}"


def report(name: str, errors: list[Any]) -> None:
    by_kind = defaultdict(list)
    for error in errors:
        by_kind[error["timings"]].append(error)
    for kind, parts in by_kind.items():
        print(line(name, kind, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("measurements", type=Path, help="a folder of tables of timings")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    tables = read_tables(arguments.measurements)
    if not tables:
        parser.error(f"{arguments.measurements} has no .csv file")

    def without(key: Callable[[Row], object], value: object) -> list[Any]:
        return errors_without(binary, tables, lambda row: key(row) == value)

    print(f"{'left out':14} {'timings':18} {'rows':>7} median  {'large':>7} median")
    report("shapes", [error for fold in range(FOLDS) for error in without(fold_of, fold)])
    sources = sorted({source_of(row) for rows in tables.values() for row in rows})
    by_source = {source: without(source_of, source) for source in sources}
    report("each source", [error for errors in by_source.values() for error in errors])
    print()
    for source, errors in by_source.items():
        report(source, errors)


if __name__ == "__main__":
    main()
