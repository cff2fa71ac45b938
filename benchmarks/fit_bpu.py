"""Fits the coefficients in `targets/horizon/cost.py` to the vendor compiler's estimates, and reports the error.

    python benchmarks/fit_bpu.py BUILD_DIR...

Each directory holds one `hb_mapper makertbin` build for bayes-e at O2: its `config.yaml`, and the per-layer reports in
`out/`. Builds of several subgraphs are skipped. Needs scipy.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from scipy.optimize import minimize

from compiler.files.reading import read_model
from passes import fold_constants
from passes.partitioning.placement import place_nodes
from patterns import Op, Tensor
from targets import find_target
from targets.horizon.cost import BAYES_COST
from targets.horizon.cost_features import CostFeatures, extract_node_features, extract_pattern_features

# Reading the inputs and writing the outputs takes time that belongs to no node.
INITIAL_COEFFICIENTS_NS = {**BAYES_COST.coefficients_ns, "builds": 5000.0, "boundary elements": 0.2}
FITTED_FEATURES = [feature for feature in INITIAL_COEFFICIENTS_NS if feature != "slow-to-compile elements"]
FOLD_COUNT = 5
MIN_LARGE_BUILD_US = 500


class Build(NamedTuple):
    """The cost features and the vendor's latency estimate of one model, in total and for each layer."""

    name: str
    features: CostFeatures
    microseconds: float
    layers: list[tuple[CostFeatures, float]]


def read_build(directory: Path) -> Build | None:
    """Return the build in `directory`, or None unless it has exactly one subgraph."""
    reports = list(directory.glob("out/*_subgraph_*.json"))
    if len(reports) != 1:
        return None
    config = yaml.safe_load((directory / "config.yaml").read_text())
    graph = fold_constants(read_model(directory / config["model_parameters"]["onnx_model"])).model.graph
    placement = place_nodes(graph, find_target("bayes-e"))
    on_cpu = set(re.findall(r"^\.*(\S+) +CPU ", (directory / "log.txt").read_text(errors="replace"), re.M))
    features_by_node = {
        match.nodes[0].name: extract_pattern_features([*map(Op, match.nodes)]) for match in placement.vendor_patterns
    }
    fused = {node for match in placement.vendor_patterns for node in match.nodes}
    for node in placement.nodes:
        if node not in fused and not any(str(node.name).endswith(suffix) for suffix in on_cpu):
            features_by_node[node.name] = extract_node_features(Op(node))
    summary = json.loads(reports[0].read_text())["summary"]
    header, *rows = summary.get("layer details") or [[]]
    layers = []
    for row in (dict(zip(header, cells)) for cells in rows):
        times = [_parse_microseconds(row[column]) for column in ("computing cost (no DDR)", "load/store cost")]
        if row["layer"] in features_by_node and max(times) >= 3:  # the report rounds to whole microseconds
            layers.append((features_by_node[row["layer"]], max(times)))
    boundary_features = Counter(
        {"builds": 1, "boundary elements": sum(Tensor(v).size for v in (*graph.inputs, *graph.outputs))}
    )
    return Build(directory.name, sum(features_by_node.values(), boundary_features), summary["latency (us)"], layers)


def _parse_microseconds(cell: str) -> float:
    match = re.match(r"([\d,.]+) us", cell)
    return float(match[1].replace(",", "")) if match else 0.0


def _to_feature_vector(features: CostFeatures) -> np.ndarray:
    """Return `features` as a vector whose product with coefficients in nanoseconds is in microseconds."""
    return np.array([features[feature] for feature in FITTED_FEATURES]) / 1e3


def fit_coefficients(builds: list[Build]) -> np.ndarray:
    """Return the coefficients that fit `builds`, by robust least squares on the logarithms of latencies.

    Model totals are fitted as well as layers, because layers overlap in time.
    """
    totals = [_to_feature_vector(build.features) / build.microseconds for build in builds]
    layers = [
        _to_feature_vector(features) / latency_us
        for build in builds
        for features, latency_us in build.layers
        if features
    ]
    rows, initial = np.array(totals + layers), np.log([INITIAL_COEFFICIENTS_NS[feature] for feature in FITTED_FEATURES])
    weights = [min(build.microseconds / MIN_LARGE_BUILD_US, 4) for build in builds]
    weights += [len(totals) / len(layers) / 2] * len(layers)

    def compute_loss(log_coefficients: np.ndarray) -> float:
        errors = np.log(rows @ np.exp(log_coefficients))
        # The second term keeps the coefficient of a rare feature near its initial value.
        return weights @ np.hypot(errors, 0.1) + 0.2 * np.sum((log_coefficients - initial) ** 2)

    return np.exp(minimize(compute_loss, initial).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    builds = [build for directory in parser.parse_args().directories if (build := read_build(directory))]
    coefficients = fit_coefficients(builds)
    rounded = [float(f"{coefficient:.3g}") for coefficient in coefficients]
    print(json.dumps(dict(zip(FITTED_FEATURES, rounded)), indent=4))
    errors = {}
    for fold in range(FOLD_COUNT):
        fold_coefficients = fit_coefficients(
            [build for index, build in enumerate(builds) if index % FOLD_COUNT != fold]
        )
        for index in range(fold, len(builds), FOLD_COUNT):
            errors[index] = (
                _to_feature_vector(builds[index].features) @ fold_coefficients / builds[index].microseconds - 1
            )
    large_indices = [index for index in errors if builds[index].microseconds >= MIN_LARGE_BUILD_US]
    layer_errors = [
        abs(_to_feature_vector(features) @ coefficients / latency_us - 1)
        for build in builds
        for features, latency_us in build.layers
    ]
    print(f"{len(layer_errors)} layers: median error {np.median(layer_errors):.0%}")
    print(f"{len(builds)} builds, each held out: median error {np.median(np.abs(list(errors.values()))):.0%}")
    large_error = np.median([abs(errors[index]) for index in large_indices])
    print(f"{len(large_indices)} of them over {MIN_LARGE_BUILD_US} us: median error {large_error:.0%}")
    for index in sorted(large_indices, key=errors.get):
        print(f"  {builds[index].name}: {builds[index].microseconds:.0f} us, {errors[index]:+.0%}")


if __name__ == "__main__":
    main()
