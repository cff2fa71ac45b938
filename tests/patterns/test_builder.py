import numpy as np
import onnx_ir as ir
import pytest

from patterns import Builder, MatchFailure, Tensor
from patterns.graph.constants import Constants


def create_variable(op, shape, dtype=ir.DataType.FLOAT):
    return Tensor(ir.Value(name="x", type=ir.TensorType(dtype), shape=ir.Shape(shape)), op)


@pytest.fixture
def op():
    return Builder(Constants())


def test_types_are_inferred_for_each_new_node(op):
    y = op.ArgMax(op.Conv(create_variable(op, [1, 3, 8, 8]), np.ones((4, 3, 3, 3)), strides=(2, 2)), axis=-3)
    assert (y.shape, y.dtype, y.producer.axis) == ((1, 1, 3, 3), ir.DataType.INT64, 1)


def test_numbers_take_the_type_of_the_other_operand(op):
    assert (create_variable(op, [2], ir.DataType.FLOAT16) * 3).producer.inputs[1].dtype == ir.DataType.FLOAT16


def test_overflowing_constant_raises_match_failure(op):
    with pytest.raises(MatchFailure, match="overflow float16"):
        create_variable(op, [2], ir.DataType.FLOAT16) * 1e6


def test_ill_formed_node_raises_match_failure(op):
    with pytest.raises(MatchFailure, match="MatMul is ill-formed"):
        create_variable(op, [2, 3]) @ np.ones((4, 5))


def test_constant_nodes_are_folded_immediately(op):
    assert op.Div(op.constant(np.array([-7, 7])), 2).array.tolist() == [-3, 3]
    assert not op.nodes


def test_helper_methods_skip_no_op_nodes(op):
    x = create_variable(op, [2, 3])
    assert op.reshape(x, (2, 3)) == op.transpose(x, (0, 1)) == op.slice(x, 0, 0, 5) == op.concat([x], 0) == x


def test_auto_pad_on_dynamic_shape_has_no_explicit_pads(op):
    static, dynamic = (
        op.MaxPool(create_variable(op, [1, 1, size]), kernel_shape=[2], auto_pad="SAME_LOWER").producer
        for size in (5, "n")
    )
    assert static.pads == (1, 0)
    with pytest.raises(MatchFailure, match="not explicit"):
        _ = dynamic.pads
