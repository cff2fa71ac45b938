"""Invariants of every pass, every rule and every compilation."""

from collections import Counter

import onnx
import pytest

from compiler import VerificationError, compile_model
from compiler.files.writing import serialize_model
from compiler.testing import assert_same_function, parse
from passes import Rewrites, Spell, get_all_rules, pipeline
from patterns import RuleSet, rule, x
from patterns.ops import Relu
from targets import find_target

BLOCK = """g (float[1, 2, 6, 6] x) => (float[1, 2, 6, 6] y)
<float[2, 2, 1, 1] w = {1, -2, 0.5, 3}, float[2] k = {0.5, 2}, float root = {1.4142135}, float one = {1},
 float half = {0.5}> {
    c = Conv(x, w) n = BatchNormalization(c, k, k, k, k) r = Relu(n) same = Mul(r, one)
    s = Div(same, root) e = Erf(s) g = Add(e, one) h = Mul(same, half) gelu = Mul(h, g)
    p = Softplus(gelu) m = Softmax<axis=1>(p) y = Sub(one, m) }"""


def test_every_rule_has_a_unique_name_and_a_summary():
    rules = list(RuleSet.from_package("passes"))
    assert [name for name, count in Counter(each_rule.name for each_rule in rules).items() if count > 1] == []
    assert [each_rule.name for each_rule in rules if not each_rule.summary] == []


def test_pass_without_matches_reports_no_modification():
    assert not Rewrites([])(parse(BLOCK)).modified
    assert Rewrites([get_all_rules()["fold_affine_into_conv"]])(parse(BLOCK)).modified


def test_opset_conversion_takes_an_opset_number():
    assert Spell(13)(parse(BLOCK)).model.opset_imports[""] == 13


def test_approximate_user_rule_without_approximate_is_reported():
    @rule(Relu(x), approximate=True)
    def relu_as_softplus(op, x):
        return op.Softplus(x)

    notes = compile_model(parse(BLOCK), "onnx", rules=[relu_as_softplus]).report.notes
    assert any("relu_as_softplus" in note and "--approximate" in note for note in notes)


@pytest.mark.parametrize("step", pipeline(find_target("tidl")), ids=lambda step: step.name)
def test_each_pass_runs_alone_on_a_copy(step):
    source = parse(BLOCK)
    before = source.SerializeToString()
    assert_same_function(source, step(source).model)
    assert source.SerializeToString() == before


@pytest.mark.parametrize("target", ["onnx", "tidl", "bayes-e", "ax620"])
def test_compilation_is_deterministic_and_recompilation_does_not_regress(target):
    first, second = (compile_model(parse(BLOCK), target, verify=False) for _ in range(2))
    assert serialize_model(first.model) == serialize_model(second.model)
    recompiled = compile_model(first.model, target).report.after
    assert recompiled.nodes <= first.report.after.nodes
    assert len(recompiled.host_nodes) <= len(first.report.after.host_nodes)


def test_pass_or_rule_can_be_skipped():
    def count_rewrites(*skipped):
        return compile_model(parse(BLOCK), "onnx", skip=skipped, verify=False).report.count_rewrites()

    assert count_rewrites()["fuse_gelu"] == count_rewrites()["fold_affine_into_conv"] == 1
    assert not {"fuse_gelu", "fold_affine_into_conv"} & set(count_rewrites("fuse_gelu", "fold-weights", "tidy"))


def test_model_is_dumped_after_each_pass(tmp_path):
    report = compile_model(parse(BLOCK), "tidl", dump_passes=tmp_path, verify=False).report
    dumps = sorted(tmp_path.iterdir())
    assert [path.stem[3:] for path in dumps] == [step.name for step in report.passes]
    for path in dumps:
        onnx.checker.check_model(path)


@rule(Relu(x))
def relu_as_leaky_relu(op, x):
    return op.LeakyRelu(x, alpha=0.01)


def test_verification_names_a_wrong_rule():
    with pytest.raises(VerificationError, match="comes from relu_as_leaky_relu at Relu_r"):
        compile_model(parse(BLOCK), "tidl", rules=[relu_as_leaky_relu])


def test_nan_output_does_not_mask_a_wrong_rule():
    text = "g (float[8] x) => (float[8] y) <float k = {0.5}> { l = Log(x) m = ReduceSum(l) s = Add(x, m) y = Relu(s) }"
    with pytest.raises(VerificationError, match="relu_as_leaky_relu"):
        compile_model(parse(text), "onnx", rules=[relu_as_leaky_relu])


@pytest.mark.parametrize("target", ["onnx", "tidl"])
def test_every_shared_case_verifies(shared, target):
    paths = sorted((shared / "cases").glob("*.onnx"))
    assert paths
    for path in paths:
        shapes = {"x": (1, 5, 8)} if "dynamic" in path.name and target != "onnx" else {}
        result = compile_model(path, target, input_shapes=shapes)
        assert result.report.verification.status == "verified", path.name
        onnx.checker.check_model(serialize_model(result.model), full_check=True)
