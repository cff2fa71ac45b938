"""`--simulate`: a compiled model with its target's integer arithmetic, behind the same float interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from compiler.quantization.simulator import simulate_plan
from patterns import InputError
from targets import QuantizationSpec, Target

if TYPE_CHECKING:
    from compiler.result import Result


def require_integer_arithmetic(target: Target) -> QuantizationSpec:
    """Return the quantization spec of `target`. Raise `InputError` if it has none."""
    if target.quantization is None:
        raise InputError(f"{target.name} has no integer arithmetic to simulate. Omit --simulate")
    return target.quantization


def simulate(result: Result) -> ir.Model:
    """Return the fake-quantized model of a `result` that was compiled with `calibrate` or `ranges`."""
    spec = require_integer_arithmetic(result.target)
    if not result.precision.ranges:
        raise InputError("--simulate needs the ranges of the tensors. Add --calibrate or --ranges")
    return simulate_plan(result.model, result.plan, spec, result.precision.ranges)
