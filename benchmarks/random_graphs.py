"""Random graphs, each compiled for one target with verification off and compared in ONNX Runtime.

A seed fixes both the graph and the target. The exit status is 1 after any fault.
"""

import argparse
import sys
from collections import Counter, defaultdict

import onnx

from benchmarks.fuzzing.trial import (
    RULES,
    VARIANTS,
    CpuTimeout,
    generate_case_for_seed,
    limit_memory,
    run_trial,
    select_skipped_rules,
    select_target_options,
)

OUTCOMES = ["equal", "ill-conditioned", "fault"]


def _format_variant(variant: dict[str, object]) -> str:
    return " ".join(str(value) if key == "target" else f"--{key} {value}" for key, value in variant.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=20_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--save", metavar="FILE", help="write the first graph to FILE instead of running it")
    arguments = parser.parse_args()
    if arguments.save:
        onnx.save(generate_case_for_seed(arguments.first).model, arguments.save)
        skips = (f"--skip {name}" for name in select_skipped_rules(arguments.first))
        print(
            f"compile {arguments.save} -o out.onnx -t {_format_variant(select_target_options(arguments.first))}", *skips
        )
        return 0
    limit_memory()
    counts, fired_rules = defaultdict[str, Counter[str]](Counter), set[str]()
    for seed in range(arguments.first, arguments.first + arguments.count):
        label = _format_variant(select_target_options(seed))
        try:
            result = run_trial(seed)
        except (Exception, CpuTimeout) as fault:
            counts[label]["fault"] += 1
            print(f"seed {seed}, {label}: {fault!r:.300}", file=sys.stderr)
        else:
            counts[label][OUTCOMES[result.ill_conditioned]] += 1
            fired_rules |= result.rules
    print("| Target |", " | ".join(OUTCOMES), "|\n|---|" + "---:|" * len(OUTCOMES))
    for label in map(_format_variant, VARIANTS):
        print(f"| `{label}` |", " | ".join(str(counts[label][outcome]) for outcome in OUTCOMES), "|")
    unfired_rules = sorted(set(RULES) - fired_rules)
    print(f"\n{len(RULES) - len(unfired_rules)} of {len(RULES)} rules fired. The others: {', '.join(unfired_rules)}")
    return int(any(count["fault"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
