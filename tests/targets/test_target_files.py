from pathlib import Path

import pytest

from compiler import InputError, check_model, compile_model
from compiler.testing import parse
from targets import find_target

EXAMPLES = Path(__file__).parents[2] / "examples"
MINIMAL_HEADER = "opset = 13\n[ops]\n"


@pytest.fixture
def load_target(tmp_path):
    def read(text, **variant):
        (tmp_path / "custom.toml").write_bytes(text.encode())
        return find_target(tmp_path / "custom.toml", **variant)

    return read


def build_model(call):
    return parse(f"g (float[1, 4, 8, 8] x) => (float[] y) {{ y = {call} }}", 17)


def get_rejection_reasons(target, call):
    return [node.reason for node in check_model(build_model(call), target).survey.host_nodes]


@pytest.mark.parametrize(
    ("row", "call", "reason"),
    [
        ("Relu = true", "Relu(x)", None),
        ("Relu = {}", "Abs(x)", "Abs is not supported"),
        ("MaxPool.kernel_shape.max = 3", "MaxPool<kernel_shape = [3, 3]>(x)", None),
        ("MaxPool.kernel_shape = {min = 2, max = 3}", "MaxPool<kernel_shape = [3, 1]>(x)", "must be 2 to 3"),
        ("Softmax.axis = -1", "Softmax<axis = 3>(x)", None),
        ("Softmax.axis = [-1, -2]", "Softmax<axis = 1>(x)", "axis is -3"),
        ("Softmax.axis = 1", "Softmax<axis = -3>(x)", None),
        ("DepthToSpace.mode = 'CRD'", "DepthToSpace<blocksize = 2>(x)", "mode is DCR"),
        ("MatMul.any_constant = ['A', 'B']", "MatMul(x, x)", "constant A or B"),
        ("Relu.input_channels.max = 3", "Relu(x)", "input channels is 4"),
        ("Relu.input_size.min = 9", "Relu(x)", "input size is (8, 8)"),
        ("Relu = true\n[tensors]\nrank.max = 3", "Relu(x)", "rank at most 3"),
        ("Relu = true\n[tensors]\nsize.max = 7", "Relu(x)", "every size at most 7"),
        ("Relu = true\n[tensors]\ntypes = 'float16'", "Relu(x)", "needs float16"),
    ],
)
def test_constraint_rejects_only_violating_nodes(load_target, row, call, reason):
    reasons = get_rejection_reasons(load_target(MINIMAL_HEADER + row), call)
    assert reason in reasons[0] if reason else not reasons


def test_example_target_uses_the_builtin_lowerings():
    result = compile_model(build_model("MaxPool<kernel_shape = [5, 5]>(x)"), str(EXAMPLES / "my_chip.toml"))
    assert (len(result.report.before.host_nodes), result.report.after.host_nodes) == (1, [])
    assert result.model.opset_imports[""] == 13
    assert len((EXAMPLES / "my_chip.toml").read_text().splitlines()) < 40


def test_overrides_extend_the_base_without_mutating_it():
    board, strided = find_target(EXAMPLES / "my_board.toml"), "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"
    for call in ("Abs(x)", strided):
        assert get_rejection_reasons(board, call)
        assert not get_rejection_reasons("tidl", call)
    assert get_rejection_reasons(board, "MaxPool<kernel_shape = [5, 5]>(x)")
    assert not get_rejection_reasons(board, "Relu(x)")


def test_row_can_replace_the_base_constraints(load_target):
    newer = load_target('base = "tidl"\n[ops.MaxPool]\nreplace = true\nkernel_shape.max = 5')
    assert not get_rejection_reasons(newer, "MaxPool<kernel_shape = [5, 5]>(x)")


def test_file_overrides_variant_fusions_layers_and_costs(load_target):
    custom = load_target(
        'base = "tidl"\nunfuse = "GELU"\nlayers.Pair = ["Abs", "Relu"]\ncost.layer_us = 7', device="tda4vm"
    )
    assert custom.variant == find_target("tda4vm").variant
    assert ("GELU" in custom.fused, custom.cost.layer_us) == (False, 7)
    assert check_model(parse("g (float[4] x) => (float[4] y) { a = Abs(x) y = Relu(a) }"), custom).survey.layers == {
        "Pair": 1
    }


def test_file_with_bom_and_crlf_is_read(load_target):
    assert list(load_target("\ufeffopset = 13\r\n[ops]\r\nRelu = true\r\n").ops) == ["Relu"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_HEADER + "Relu = true\nconv = true", "line 4: ops.conv: .* Did you mean Conv"),
        (MINIMAL_HEADER + "Relu = 'yes'", "line 3: ops.Relu: must be true, false or a table"),
        (MINIMAL_HEADER + "Relu = True", "not valid TOML.*line 3.*Relu = True"),
        (MINIMAL_HEADER + "[ops.Conv]\nstrides = 1\n\n[ops.MaxPool]\nstrides = 'two'", "line 7: ops.MaxPool.strides"),
        (MINIMAL_HEADER + "[ops.Conv]\nstride = [\n1,\n2]", "line 4: .* Did you mean strides"),
        (MINIMAL_HEADER + "Conv.constant = 'weights'", "line 3: .* Choose from: X, W, B"),
        (MINIMAL_HEADER + "Conv.group = {min = 4, max = 2}", "min is above max"),
        (MINIMAL_HEADER + "Conv.group = {most = 2}", "most is not a valid key"),
        (MINIMAL_HEADER + "Conv.group = []", "is empty"),
        (MINIMAL_HEADER + "Concat.axis = [1, -1]", "every axis from the front"),
        (MINIMAL_HEADER + "[cost]\nmacs_per_us = 0", "line 4: .* positive"),
        ("opset = 5\n[ops]", "line 1: opset: must be from 11"),
        ("# a comment\nbase = 'tdil'", "line 2: base: unknown target"),
        ("version = 2", "reads version 1"),
        ("opest = 13", "Did you mean opset"),
        ("", "needs an opset"),
    ],
)
def test_error_names_the_line_and_cause(load_target, text, message):
    with pytest.raises(InputError, match=message):
        load_target(text)
