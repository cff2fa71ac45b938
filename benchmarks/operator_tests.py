"""ONNX's own operator tests, compiled for each target with verification off and compared in ONNX Runtime.

Every input but the first becomes a constant. The exit status is 1 after a wrong result or a crash.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from compiler import CompileError, compile_model
from compiler.files.writing import serialize_model
from patterns.semantics.runtime import NotRunnable, Session

TARGETS = ["onnx", "onnx:11", "tidl", "bayes-e", "bayes", "bernoulli2", "ax620", "ax630c", "ax650", "synet"]
OUTCOMES = ["equal", "newer opset", "rejected", "wrong", "crashed"]


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: dict[str, Any]


def convert_inputs_to_constants(model: onnx.ModelProto, inputs: Iterable[Any]) -> dict[str, Any]:
    """Store every tensor of `inputs` except the first as an initializer of `model`, and return the remaining feeds."""
    feeds = {}
    for index, (declared, value) in enumerate(zip(list(model.graph.input), inputs)):
        data = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        data = np.asarray(data) if isinstance(data, np.generic) else data
        if index and declared.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, declared.name))
            model.graph.input.remove(declared)
            model.ir_version = max(model.ir_version, 4)
        else:
            feeds[declared.name] = data
    return feeds


def load_operator_tests() -> Iterator[tuple[str, onnx.ModelProto, dict[str, Any]]]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        yield test.name, test.model, convert_inputs_to_constants(test.model, test.data_sets[0][0])


def load_light_models() -> Iterator[tuple[str, onnx.ModelProto, dict[str, Any]]]:
    for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")):
        model, rng = onnx.load(path), np.random.default_rng(0)
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        shapes = {
            value.name: value.type.tensor_type.shape.dim
            for value in model.graph.input
            if value.name not in initializer_names
        }
        feeds = {name: rng.random([dim.dim_value for dim in dims], np.float32) for name, dims in shapes.items()}
        yield path.stem, model, feeds


def filter_runnable_cases(sources: Iterable[tuple[str, onnx.ModelProto, dict[str, Any]]]) -> Iterator[Case]:
    """Yield the deterministic cases of `sources` that ONNX Runtime can run, with their expected outputs."""
    for name, model, feeds in sources:
        if not any(word in name for word in ("bernoulli", "random", "training_dropout")):
            try:
                yield Case(name, model, feeds, Session(model.SerializeToString(), threads=1).run(feeds))
            except NotRunnable:
                continue


def is_close(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_close, expected, actual))
    expected, actual = np.asarray(expected), np.asarray(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(expected, actual))
    relative, absolute = (2e-2, 2e-2) if expected.dtype == np.float16 else (1e-3, 1e-4)
    return bool(np.allclose(actual, expected, relative, absolute, equal_nan=True))


def run_case(case: Case, target: str) -> tuple[str, str]:
    """Compile `case` for `target`, and return an item of `OUTCOMES` and the reason for it."""
    name, _, opset = target.partition(":")
    try:
        result = compile_model(case.model, name, opset=int(opset) if opset else None, verify=False)
        compiled = serialize_model(result.model)
        onnx.checker.check_model(compiled)
    except CompileError as error:
        return "rejected", str(error)
    except Exception as error:
        return "crashed", repr(error)
    try:
        actual = Session(compiled, threads=1).run(case.feeds)
    except NotRunnable as error:
        return "wrong", str(error)
    if list(actual) != list(case.expected) or not all(map(is_close, case.expected.values(), actual.values())):
        return "wrong", f"after {', '.join(result.report.count_rewrites())}"
    return ("newer opset" if opset and result.report.opset > int(opset) else "equal"), ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, metavar="TARGET[:OPSET]")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose name contains TEXT")
    parser.add_argument(
        "--light", action="store_true", help="run onnx's bundled light models instead of its operator tests"
    )
    arguments = parser.parse_args()
    sources = load_light_models() if arguments.light else load_operator_tests()
    counts = {target: Counter[str]() for target in arguments.targets}
    for case in filter_runnable_cases(source for source in sources if arguments.only in source[0]):
        for target, count in counts.items():
            outcome, reason = run_case(case, target)
            count[outcome] += 1
            if reason:
                print(f"{target} {case.name} {outcome}: {reason}", file=sys.stderr)
    print("| Target |", " | ".join(OUTCOMES), "|\n|---|" + "---:|" * len(OUTCOMES))
    for target, count in counts.items():
        print(f"| {target} |", " | ".join(str(count[outcome]) for outcome in OUTCOMES), "|")
    return int(any(count["wrong"] or count["crashed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
