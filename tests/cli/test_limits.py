"""Small model files that describe huge graphs or tensors."""

import resource
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from compiler import InputError, compile_model
from compiler.files import size
from compiler.testing import parse

COMPILE = "compile model.onnx -t onnx -o out.onnx"
HUGE = "1048576, 1048576"  # 4 TiB of floats


def save_model(text):
    onnx.save(parse(text), "model.onnx")


def test_too_many_nodes_are_rejected(assert_rejected, monkeypatch):
    monkeypatch.setattr(size, "MAX_NODE_COUNT", 3)
    assert_rejected(COMPILE, "more than 3 nodes")


def save_function_chain(count, body):
    """Save a model with `count` functions. Each has `body`, in which NEXT calls the following function."""
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    functions = [f"{header} F{n} (a) => (b) {{ {body.replace('NEXT', f'f.F{n + 1}')} }}" for n in range(count)]
    main = '<ir_version: 8, opset_import: ["": 17, "f": 1]> g (float[2] x) => (float[2] y) { y = f.F0(x) }'
    text = "\n".join([main, *functions, f"{header} F{count} (a) => (b) {{ b = Neg(a) }}"])
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


def test_functions_count_as_inlined(assert_rejected):
    save_function_chain(40, "h = NEXT(a)  b = NEXT(h)")
    assert_rejected(COMPILE, "more than 1,000,000 nodes")


def test_recursive_function_is_rejected(assert_rejected):
    save_function_chain(1, "b = f.F0(a)")
    assert_rejected(COMPILE, "call themselves")


def test_maximum_call_depth_compiles(npufit):
    save_function_chain(size.MAX_CALL_DEPTH - 1, "b = NEXT(a)")
    assert npufit(COMPILE).status == 0


def build_nested_model(depth):
    result, nodes = "y0", "y0 = Neg(x)"
    for n in range(1, depth + 1):
        branches = f"then_branch = t{n} () => (float[2] {result}) {{ {nodes} }}, "
        branches += f"else_branch = e{n} () => (float[2] z{n}) {{ z{n} = Abs(x) }}"
        result, nodes = f"y{n}", f"y{n} = If<{branches}>(c)"
    return ir.from_proto(parse(f"g (float[2] x, bool c) => (float[2] {result}) {{ {nodes} }}"))


def add_nesting_levels(model, levels):
    """Nest the graph of `model` deeper by `levels`, which ONNX's text parser would reject."""
    for n in range(levels):
        inner, condition = list(model.graph), model.graph.inputs[1]
        model.graph.remove(inner)
        body = ir.Graph([], [model.graph.outputs.pop()], nodes=inner, name=f"outer{n}")
        node = ir.node("If", [condition], {"then_branch": body}, outputs=[ir.Value(name=f"outer{n}")])
        model.graph.append(node)
        model.graph.outputs.append(node.outputs[0])
    return model


def test_maximum_subgraph_depth_compiles(npufit):
    ir.save(build_nested_model(size.MAX_SUBGRAPH_DEPTH), "model.onnx")
    assert npufit(COMPILE).status == 0
    assert onnx.load("out.onnx").graph.node[0].op_type == "If"


@pytest.mark.parametrize("levels", [1, 10])
def test_deeper_subgraphs_are_rejected(assert_rejected, levels):
    model = add_nesting_levels(build_nested_model(size.MAX_SUBGRAPH_DEPTH), levels)
    ir.save(model, "model.onnx")
    assert_rejected(COMPILE, "more than 30 deep")
    with pytest.raises(InputError, match="more than 30 deep"):
        compile_model(model, "onnx")


@pytest.mark.parametrize("target", ["onnx", "tidl", "bayes-e"])
@pytest.mark.parametrize(
    "text",
    [
        f"g (float[{HUGE}] x) => (float[{HUGE}] y) {{ y = Relu(x) }}",
        f"""g (float[1] x) => (float[1, 1] y) <int64[2] s = {{{HUGE}}}> {{
            c = ConstantOfShape(s)  e = Exp(c)  a = Add(e, x)  y = ReduceSum(a) }}""",
        f"""g (float[1] x) => (float[1] y) <int64[2] s = {{{HUGE}}}> {{
            c = Expand(x, s)  n = Size(c)  f = Cast<to = 1>(n)  y = Mul(x, f) }}""",
    ],
    ids=["input", "constant", "only in the source"],
)
def test_a_huge_tensor_is_never_allocated(npufit, text, target):
    save_model(text)
    status, out, _ = npufit(f"compile model.onnx -t {target} -o out.onnx")
    assert status == 0
    assert "the limit is 4 GiB" in out
    assert "the limit is 4 GiB" in npufit("verify model.onnx out.onnx").out


def test_huge_symbolic_input_is_not_allocated(npufit):
    save_model(f"g (float[N, {HUGE}] x) => (float[N, {HUGE}] y) {{ y = Relu(x) }}")
    assert "the limit is 4 GiB" in npufit(COMPILE).out


@pytest.mark.parametrize("data", [None, b"\0" * 4])
@pytest.mark.parametrize("is_node", [False, True])
def test_weight_with_too_little_data_is_rejected(assert_rejected, data, is_node):
    model = parse(f"g (float[1] x) => (float[{HUGE}] y) {{ y = Add(x, w) }}")
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1 << 20, 1 << 20], raw_data=data)
    if is_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    onnx.save(model, "model.onnx")
    assert_rejected(COMPILE, "does not hold the data of its shape")


@pytest.mark.parametrize("target", ["tidl", "bayes-e"])
def test_recursion_depth_is_independent_of_graph_size(target):
    steps = ["Sin", "Relu", "Transpose", "Hardmax", "Transpose"] * 60
    body = " ".join(f"t{n + 1} = {step}(t{n})" for n, step in enumerate(steps))
    model = parse(f"g (float[1, 4, 4, 4] t0) => (float[1, 4, 4, 4] t{len(steps)}) {{ {body} }}")
    compile_model(model, target, verify=False)  # imports nest deeply too
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(150)
    try:
        assert compile_model(model, target, verify=False).report.after.host_nodes
    finally:
        sys.setrecursionlimit(previous)


def test_external_tensor_count_may_exceed_the_open_file_limit(npufit):
    body = " ".join(f"t{n + 1} = Conv(t{n}, w{n})" for n in range(200))
    model = parse(f"g (float[1, 2, 4, 4] t0) => (float[1, 2, 4, 4] t200) {{ {body} }}")
    swap = np.float32([[0, 1], [1, 0]]).reshape(2, 2, 1, 1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(swap, f"w{n}") for n in range(200))
    onnx.save(model, "model.onnx", save_as_external_data=True, size_threshold=0)
    previous = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, previous[1]))
    try:
        assert "Verified" in npufit(COMPILE).out
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, previous)


def test_node_with_many_rewritten_inputs_compiles():
    body = " ".join(f"a{n} = LeakyRelu<alpha = 0.{n + 1}1>(x)  b{n} = Identity(a{n})" for n in range(40))
    joined = ", ".join(f"b{n}" for n in range(40))
    result = compile_model(
        parse(f"g (float[2] x) => (float[80] y) {{ {body} y = Concat<axis = 0>({joined}) }}"), "onnx"
    )
    assert result.report.verification.status == "verified"
    assert {node.op_type for node in result.model.graph} == {"LeakyRelu", "Concat"}
