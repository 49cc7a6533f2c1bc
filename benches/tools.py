"""Checking and compiling schedules, and reading logs."""

import sys
from collections.abc import Iterator

from benches import page
from benches.running import RINGFENCE, ROOT, SCRATCH, Words, cost, output

SCHEDULES = ROOT / "examples/schedules"
LOG_BYTES = 10**9


def _row(work: str, command: Words) -> list[object]:
    seconds, memory = min(cost(command) for _ in range(3))
    return [work, seconds, memory / 1e6]


def times() -> Iterator[str]:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    rows, schedule, log = [], SCRATCH / "ring.xml", SCRATCH / "job.log"
    for ranks in (224, 708):
        schedule.write_text(xml := output([sys.executable, SCHEDULES / "ring.py", ranks]))
        work = f"Check a ring of {ranks} ranks, {xml.count('<step'):,} steps"
        rows.append(_row(work, [RINGFENCE, "check", schedule]))
    schedule.unlink()
    ring = [sys.executable, SCHEDULES / "ring.py", 256]
    rows.append(_row("Compile a ring of 256 ranks", ring))
    all_pairs = [sys.executable, SCHEDULES / "all_pairs.py", 64, "--instances", 16]
    rows.append(_row("Compile all-pairs for 64 ranks, in 16 instances", all_pairs))

    samples = sorted((ROOT / "crates/ringfence-diagnose/tests/logs").iterdir())
    lines = b"".join(sample.read_bytes() for sample in samples)
    with log.open("wb") as file:
        file.writelines(lines for _ in range(LOG_BYTES // len(lines)))
    # It exits with 1 on finding a failure.
    explain = ["sh", "-c", '"$@"; [ $? -le 1 ]', "sh", RINGFENCE, "explain", log]
    rows.append(_row("Explain 1 GB of logs that are nearly all errors", explain))
    log.unlink()
    yield page.table(["", "Seconds", "Peak MB"], rows)
