"""How a result looks in a notebook."""

from html import escape

from tp_plan._tables import Table

MOST_ROWS = 25
_LAYOUT = ["dp", "tp", "pp", "cp", "ep", "batch"]
_TRAINING = ["schedule", "micro_batch", "zero", "sequence_parallel", "recompute"]
_TIMES = ["step_time_s", "first_token_s", "token_s", "tokens_per_s", "utilisation"]
_POOLS = [
    f"{pool}_{degree}".lstrip("_")
    for pool in ("", "prefill", "decode")
    for degree in ("replicas", "dp", "tp", "pp", "ep")
    if pool or degree != "replicas"
]
_UNDER_LOAD = ["devices", "requests_per_s", "first_token_s", "token_s", "tokens_per_s"]
# The columns to show for the tables that have more than fit on a page.
_COLUMNS = {
    "candidates": [*_LAYOUT, *_TRAINING, *_TIMES, "needed_bytes", "near_limit", "fits"],
    "deployments": [*_POOLS, *_UNDER_LOAD, "cost_per_million_tokens", "binding", "keeps_limits"],
    "trials": ["round", *_LAYOUT, *_TRAINING, "predicted_s", "measured_s"],
}
_SHARES = ("utilisation", "parallel_efficiency", "relative_error", "_error", "_bias")


def _heading(column: str) -> str:
    if column.endswith("_per_s"):
        return column.replace("_per_", "/")
    return column.removesuffix("_s").removesuffix("_bytes").replace("_", " ")


def _cell(column: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if column.endswith("_bytes"):
        return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.1f} MiB"
    if column.endswith("_s") and not column.endswith("_per_s"):
        return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"
    if column.endswith(_SHARES):
        return f"{value:.1%}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _columns(name: str, table: Table) -> list[str]:
    present = [key for row in table for key, value in row.items() if not isinstance(value, list)]
    if name == "candidates" and "binding" in present:
        name = "deployments"
    columns = [key for key in _COLUMNS.get(name, dict.fromkeys(present)) if key in present]
    degrees = ("cp", "ep", "prefill_dp", "prefill_ep", "decode_dp", "decode_ep")
    idle = [key for key in degrees if all(row.get(key, 1) == 1 for row in table)]
    return [key for key in columns if key not in idle + (_TRAINING if "batch" in present else [])]


def table_html(name: str, table: Table) -> str:
    columns = _columns(name, table)
    lines = ["".join(f"<th>{escape(_heading(column))}</th>" for column in columns)]
    lines += [
        "".join(f"<td>{escape(_cell(column, row.get(column)))}</td>" for column in columns)
        for row in table[:MOST_ROWS]
    ]
    rest = f"<p>and {len(table) - MOST_ROWS:,} more rows</p>" if len(table) > MOST_ROWS else ""
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>" + rest


def report_html(text: str, is_open: bool) -> str:
    return (
        f"<details{' open' if is_open else ''}><summary>Full report</summary>"
        f"<pre>{escape(text)}</pre></details>"
    )
