"""Helpers for tests of models that a rule must not match."""

import onnx
import pytest

import passes
from compiler.testing import parse
from patterns import Editor
from patterns.analysis.assumptions import FINITE_INPUTS


def parametrize_near_misses(cases):
    """Parametrize a test by `cases`: (rule name, model that the rule must not match, expected reason)."""
    return pytest.mark.parametrize(("name", "model", "reason"), cases, ids=[name for name, *_ in cases])


def get_match_failure(name, model, opset=18):
    """Return why the rule `name` does not match the valid `model`. The model is not run, so it needs no kernels."""
    rule, source = getattr(passes, name), parse(model, opset) if isinstance(model, str) else model
    onnx.checker.check_model(source, full_check=True)
    folded = passes.fold_constants(source).model
    FINITE_INPUTS.set(folded.graph, True)
    reason = rule.why_not(Editor(folded))
    assert reason.startswith("at "), reason  # it was tried at some node, and matched at none
    return reason
