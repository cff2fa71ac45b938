"""Fits the rates of Axera's cost models to published board latencies, and cross-validates them.

    python benchmarks/axera/fit.py

published.csv holds milliseconds at batch 1 in 8 bits. AX620A, half NPU: the ResNet, ResNeXt, SE-ResNet and DenseNet
families from tpoisonooo/deploee-benchmark (5c8a496), the rest from AXERA-TECH/ax-samples (3580a0d). The other devices:
ax-samples (83fa86a). skeletons.zip holds the models as export.py rebuilds them.
"""

import csv
import math
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from passes import fold_constants, normalise, simplify
from passes.context import PassContext
from passes.partitioning.planning import create_plan
from patterns import Editor
from targets import find_target

HERE = Path(__file__).parent
PUBLISHED = list(csv.DictReader((HERE / "published.csv").read_text().splitlines()))
DEVICES = list(PUBLISHED[0])[3:]


@cache
def load_offloaded_plan(name):
    """Return an execution plan with every node on the NPU, and the graph, for the model `name` as exported."""
    with zipfile.ZipFile(HERE / "skeletons.zip") as archive:
        proto = onnx.load_from_string(archive.read(name))
    model = ir.from_proto(proto)
    for tensor in proto.graph.initializer:
        if not tensor.raw_data:
            ones = np.broadcast_to(np.float32(1), tensor.dims)
            model.graph.initializers[tensor.name].const_value = ir.Tensor(ones)
    editor = Editor(model)
    for compiler_pass in (normalise, fold_constants, simplify):
        compiler_pass.run(PassContext(editor))
    plan = create_plan(model, find_target("ax620"))
    groups = tuple(replace(group, host_fallback=None) for group in plan.groups)
    return replace(plan, groups=groups, partitions=()), model.graph


@dataclass
class RateFit:
    """A linear regression: latency is `fixed_us`, plus each cost feature divided by its rate."""

    rows: list
    measured_us: np.ndarray
    fixed_us: np.ndarray
    features: np.ndarray
    shipped_rates: dict

    @classmethod
    def from_device(cls, column):
        """Return the regression data for `column` of published.csv, which is named "target device"."""
        name, _, device = column.partition(" ")
        target, rows = find_target(name, device=device), [row for row in PUBLISHED if row[column]]
        infinite_rates = dict.fromkeys(target.cost.FITTED_RATES, math.inf)

        def estimate_latencies(rates):
            cost = replace(target.cost, **rates)
            return np.array([cost.estimate_plan(*load_offloaded_plan(row["model"])).microseconds for row in rows])

        fixed_us = estimate_latencies(infinite_rates)
        features = np.stack(
            [estimate_latencies(infinite_rates | {rate: 1}) - fixed_us for rate in infinite_rates], axis=1
        )
        measured_us = np.array([1000 * float(row[column]) for row in rows])
        return cls(rows, measured_us, fixed_us, features, {rate: getattr(target.cost, rate) for rate in infinite_rates})

    def fit_rates(self, selected_rows=slice(None)):
        """Return the rates that minimize the squared relative error on `selected_rows`.

        A feature that no selected model has gets zero cost.
        """
        weighted, expected = (
            (self.features / self.measured_us[:, None])[selected_rows],
            (1 - self.fixed_us / self.measured_us)[selected_rows],
        )
        return 1 / np.maximum(np.linalg.lstsq(weighted, expected)[0], 1e-12)

    def predict_held_out(self, column):
        """Return each model's latency, predicted by a fit without the rows that share its value in `column`."""
        keys = np.array([row[column] for row in self.rows])
        return self.fixed_us + [
            features @ (1 / self.fit_rates(keys != key)) for key, features in zip(keys, self.features)
        ]

    def compute_scores(self, predicted):
        """Return the median and maximum relative error of `predicted`, and Spearman's rank correlation."""
        errors = abs(predicted / self.measured_us - 1)
        ranks = [
            (latencies[:, None] > latencies).sum(1) + (latencies[:, None] == latencies).sum(1) / 2
            for latencies in (predicted, self.measured_us)
        ]
        return np.median(errors), errors.max(), np.corrcoef(*ranks)[0, 1]


if __name__ == "__main__":
    for device in DEVICES:
        fit = RateFit.from_device(device)
        print(
            f"\n## {device}\n\n"
            + ", ".join(f"{name}={rate:.3g}" for name, rate in zip(fit.shipped_rates, fit.fit_rates()))
        )
        print("\n| Model | Board ms | Predicted ms | Error |\n|---|--:|--:|--:|")
        for row, board, time in zip(fit.rows, fit.measured_us, fit.predict_held_out("model")):
            print(f"| {row['model']} | {board / 1000:.2f} | {time / 1000:.2f} | {time / board - 1:+.0%} |")
        for column in ("model", "family"):
            median, worst, correlation = fit.compute_scores(fit.predict_held_out(column))
            print(
                f"\nOne {column} held out: median {median:.1%}, worst {worst:.0%}, rank correlation {correlation:.3f}"
            )
