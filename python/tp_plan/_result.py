"""What a workflow returns."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tp_plan import _core
from tp_plan._html import report_html, table_html
from tp_plan._tables import MAIN_TABLES, tables_of

if TYPE_CHECKING:
    import pandas


class Result(Mapping[str, Any]):
    """The command's JSON document as a mapping. It also stands for the file that the command would
    write, so a plan, stats or a calibrated cluster can be passed straight on."""

    ok: bool
    """False where the answer is no: nothing fits, or a check failed."""
    text: str
    """What the command prints."""
    notes: list[str]
    """Its warnings, which the logger `tp_plan` has had too."""

    def __init__(self, command: str, result: _core.Result) -> None:
        self.ok = result.ok
        self.text = result.text
        self.notes = result.notes
        self._command = command
        self._document: dict[str, Any] = json.loads(result.json)
        self._file = result.file

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __len__(self) -> int:
        return len(self._document)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text.rstrip("\n")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what the command's `-o` would, whole or not at all."""
        _core.save(file_of(self), path)

    @property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Flat rows by the table's name, the main one first. Memory is the fullest stage's."""
        return tables_of(self._command, self._document)

    def to_pandas(self, table: str | None = None) -> "pandas.DataFrame":
        """One of `tables`, by default the main one."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas needs pandas: pip install pandas") from error
        tables = self.tables
        name = table or MAIN_TABLES[self._command]
        if name not in tables:
            raise KeyError(f"this result has no table '{name}'; it has {', '.join(tables)}")
        return pandas.DataFrame(tables[name])

    def _repr_html_(self) -> str:
        name = "sources" if self._command == "compare_runs" else MAIN_TABLES[self._command]
        table = self.tables.get(name, [])
        return table_html(name, table) + report_html(self.text, is_open=not (self.ok and table))


def file_of(result: Result) -> str:
    if result._file:
        return result._file
    if result._command in ("plan", "tune", "export"):
        missing = "launch" if result._command == "export" else "plan"
        raise _core.InputError(
            f"this result has no {missing}\n  check `ok` first; its text says why"
        )
    raise _core.InputError(f"{result._command} makes no file\n  only a command that takes -o does")
