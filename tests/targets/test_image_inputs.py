import pytest

from compiler import CompileError, compile_model
from tests.small_models import build_model_from_text


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2", "ax620", "ax650", "tidl"])
def test_uint8_image_input_meets_require_offload(target):
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    result = compile_model(model, target, input_format="uint8", require_offload=True)
    assert {node.op for node in result.report.after.host_nodes} <= {"Cast"}


def test_cast_of_an_input_without_a_format_fails_require_offload():
    model = build_model_from_text("f = Cast<to=1>(x); y = Conv(f, w)", "uint8[1,3,16,16] x", w=(8, 3, 3, 3))
    with pytest.raises(CompileError, match="first Cast"):
        compile_model(model, "bayes-e", require_offload=True)


@pytest.mark.parametrize("target", ["bayes-e", "bernoulli2"])
def test_input_conversion_is_not_host_work(target):
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    report = compile_model(model, target, input_format="uint8").report
    assert (report.after.host_nodes, report.after.estimate.crossing_microseconds) == ([], 0)
    assert any("drops the preprocessing of x" in note for note in report.notes)


def test_cast_that_pulsar_cannot_load_is_a_host_partition():
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    result = compile_model(model, "ax620", input_format="uint8")
    assert [partition.name for partition in result.partitions] == ["0_host", "1_npu"]
    assert any("only 1_npu.onnx of --split" in note for note in result.report.notes)


def test_int8_image_input_needs_a_host_cast_on_the_bpu():
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    with pytest.raises(CompileError, match="first Cast"):
        compile_model(model, "bayes-e", input_format="int8", require_offload=True)


@pytest.mark.parametrize("color", ["rgb", "yuv"])
def test_bernoulli2_supports_nhwc_image_inputs(color):
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    result = compile_model(model, "bernoulli2", input_format=f"uint8:nhwc:{color}", output_format="nhwc")
    assert result.report.after.host_nodes == []


def test_bernoulli2_needs_a_host_cast_for_planar_yuv():
    model = build_model_from_text("y = Conv(x, w)", "float[1,3,16,16] x", w=(8, 3, 3, 3))
    (cast,) = compile_model(model, "bernoulli2", input_format="uint8:yuv").report.after.host_nodes
    assert cast.op == "Cast"
