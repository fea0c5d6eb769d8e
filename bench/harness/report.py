"""Results as Markdown, ready for docs/performance.md."""

from collections.abc import Iterable, Sequence


def format_number(value: float) -> str:
    """Three significant digits, which exceeds the precision of these timings."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.0f}×" if ratio >= 9.995 else f"{ratio:.2f}×"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    cells = [[c if isinstance(c, str) else format_number(c) for c in row] for row in rows]
    rule = ["--:" if cell[:1].isdigit() else "---" for cell in cells[0]]
    lines = ["| " + " | ".join(row) + " |" for row in (header, rule, *cells)]
    print(f"### {title}\n", *lines, sep="\n", end="\n\n", flush=True)
