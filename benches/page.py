"""Tables, and their places in docs/performance.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benches.running import ROOT, Times

PAGE = ROOT / "docs/performance.md"


def number(value: float) -> str:
    """Three digits, or all before the point."""
    return (
        f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def size_name(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (number(cell) if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(texts) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def by_size(corner: str, rows: Mapping[str, Times], sizes: Sequence[int]) -> str:
    cells = ([name, *(times.get(size, "") for size in sizes)] for name, times in rows.items())
    return table([corner, *map(size_name, sizes)], cells)


def find(pattern: str, text: str) -> tuple[str, ...]:
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise RuntimeError(f"expected {pattern!r} in:\n{text}")
    return found.groups()


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", lines, re.MULTILINE))
    name, cores = fields.get("model name", "processor"), lines.count("processor\t")
    family, model = fields.get("cpu family"), fields.get("model")
    return f"{cores} cores ({name}, family {family}, model {model})"


def replace(section: str, text: str) -> None:
    start, end = f"<!-- figures: {section} -->\n", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if not found or end not in rest:
        raise SystemExit(f"{PAGE} has no place for the section {section}")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")
