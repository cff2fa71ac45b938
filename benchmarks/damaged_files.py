"""Damaged model, manifest, ranges and target files, each given to the command line.

A seed fixes the file and its damage. The exit status is 1 after a traceback, a hang or anything but one error message.
"""

import argparse
import shlex
import sys
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.fuzzing.commands import FILE_TYPES, prepare_damaged_command, run_damaged_command
from benchmarks.fuzzing.trial import CpuTimeout, limit_memory

OUTCOMES = ["clear error", "result", "fault"]


def run_case(kind: str, seed: int) -> str:
    """Return the item of `OUTCOMES` for the file type `kind` damaged with `seed`, and print any fault."""
    try:
        return OUTCOMES[run_damaged_command(kind, seed)]
    except (Exception, CpuTimeout) as fault:
        frame = traceback.extract_tb(fault.__traceback__)[-1]
        print(f"{kind} {seed}: {Path(frame.filename).name}:{frame.lineno} {fault!r:.200}", file=sys.stderr)
        return "fault"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="cases for each file type")
    parser.add_argument("--kind", action="append", choices=FILE_TYPES)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the first case to DIR instead of running it")
    arguments = parser.parse_args()
    kinds, seeds = arguments.kind or list(FILE_TYPES), range(arguments.first, arguments.first + arguments.count)
    if arguments.save:
        arguments.save.mkdir(exist_ok=True)
        print("npufit", shlex.join(prepare_damaged_command(kinds[0], arguments.first, arguments.save)))
        return 0
    limit_memory()
    counts = {kind: Counter(run_case(kind, seed) for seed in seeds) for kind in kinds}
    print("| File |", " | ".join(OUTCOMES), "|\n|---|" + "---:|" * len(OUTCOMES))
    for kind, count in counts.items():
        print(f"| {kind} |", " | ".join(str(count[outcome]) for outcome in OUTCOMES), "|")
    return int(any(count["fault"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
