"""Loops, branches and sequences become plain tensor operators with the same values."""

import pytest

from compiler import compile_model
from compiler.testing import parse, rewrite
from passes import ImportOperators, convert_if_to_selection, unroll_loop
from passes.importing.control_flow import MAX_TRIP_COUNT

CONTROL_FLOW_OPS = ("If", "Loop", "Scan", "Sequence")
LOOP = """g (float[2, 4] x%s) => (float[2, 4] y, float[N, 2, 4] steps)
<int64 count = {%d}, int64 stop = {%d}, bool true = {1}> {
    y, steps = Loop(%s, true, x) <body = b (int64 i, bool go, float[2, 4] h)
        => (bool next, float[2, 4] g, float[2, 4] s)
    <float[4, 4] w = {1, 0, 2, 0, -1, 1, 0, 0, 0, 3, 1, 0, 1, 0, 0, -2}> {
        p = MatMul(h, w) k = Cast<to = 1>(i) q = Mul(x, k) r = Add(p, q) g = Tanh(r)
        s = Neg(g) next = Less(i, stop) }> }"""
BRANCH = """g (float[1, 4] x) => (float[N, M] y) <float zero = {0}, int64[2] repeats = {4, 1}> {
    total = ReduceSum<keepdims = 0>(x) positive = Greater(total, zero)
    y = If(positive) <then_branch = t () => (float[N, M] a) { %s },
        else_branch = e () => (float[N, M] b) { b = Tanh(x) }> }"""


def import_model(text, target="ax650", **options):
    """Return the operator types after a verified compilation."""
    result = compile_model(parse(text), target, **options)
    assert result.report.verification.status == "verified"
    return [node.op_type for node in result.model.graph]


def has_control_flow(op_types):
    return any(name in op_type for op_type in op_types for name in CONTROL_FLOW_OPS)


@pytest.mark.parametrize(
    ("count", "stop", "operand", "iteration_count"), [(3, 9, "count", 3), (9, 1, "count", 2), (0, 3, '""', 4)]
)
def test_loop_unrolls_until_its_trip_count_or_condition(count, stop, operand, iteration_count):
    assert rewrite(LOOP % ("", count, stop, operand), unroll_loop).ops.count("MatMul") == iteration_count


def test_iterations_share_their_weights():
    graph = rewrite(LOOP % ("", 5, 9, "count"), unroll_loop).model.graph
    assert len({node.inputs[1] for node in graph if node.op_type == "MatMul"}) == 1


def test_loop_above_the_limit_stays_and_is_named_as_the_cause():
    text = LOOP.replace("float[N, 2, 4] steps)", "float[N, 2, 4] z)")[:-1] + "z = Softmax(steps) }"
    report = compile_model(parse(text % ("", MAX_TRIP_COUNT + 1, 1000, "count")), "tidl").report
    loop, softmax = report.after.host_nodes
    assert f"more than {MAX_TRIP_COUNT} iterations" in loop.remedy
    assert f"because of Loop {loop.name}" in softmax.reason


def test_trip_count_from_an_input_needs_input_value():
    text = LOOP % (", int64 n", 0, 9, "n")
    assert "--input-value n=VALUE" in compile_model(parse(text), "tidl").report.after.host_nodes[0].remedy
    assert not has_control_flow(import_model(text, input_values={"n": 3}))


def test_loop_stays_for_the_onnx_target_and_on_request():
    text = LOOP % ("", 3, 9, "count")
    assert "Loop" in import_model(text, "onnx")
    assert "Loop" in import_model(text, keep_on_host=["y"])
    assert "Loop" in import_model(text, skip=["unroll_loop"])


def test_nested_control_flow_with_a_growing_state_and_a_sequence():
    text = """g (float[1, 4] x) => (float[N, 4] y, float[M, 4] z)
    <int64 count = {3}, int64 one = {1}, bool true = {1}> {
        empty = SequenceEmpty<dtype = 1>()
        y, list = Loop(count, true, x, empty) <body = b (int64 i, bool go, float[K, 4] h, seq(float[1, 4]) s)
                => (bool next, float[L, 4] grown, seq(float[1, 4]) longer) {
            next = Identity(go) is_second = Equal(i, one)
            row = If(is_second) <then_branch = t () => (float[1, 4] a) { a = Sigmoid(x) },
                else_branch = e () => (float[1, 4] c) {
                    c = Loop(count, true, x) <body = inner (int64 j, bool on, float[1, 4] u)
                        => (bool more, float[1, 4] v) {
                        more = Identity(on) v = Tanh(u) }> }>
            grown = Concat<axis = 0>(h, row) longer = SequenceInsert(s, row) }>
        z = ConcatFromSequence<axis = 0>(list) }"""
    assert not has_control_flow(import_model(text))


@pytest.mark.parametrize("input_direction", [0, 1])
@pytest.mark.parametrize(("output_axis", "output_direction"), [(0, 0), (-1, 1)])
def test_scan_unrolls_along_any_axis_and_direction(input_direction, output_axis, output_direction):
    text = f"""g (float[2] start, float[2, 3] x) => (float[2] y, float[A, B] z) {{
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [{input_direction}],
            scan_output_axes = [{output_axis}], scan_output_directions = [{output_direction}],
            body = b (float[2] h, float[2] e) => (float[2] g, float[2] s) {{
                p = Sub(e, h) g = Tanh(p) s = Neg(g) }}> }}"""
    assert not has_control_flow(import_model(text))


def test_inexpensive_if_becomes_a_selection_where_that_is_offloaded():
    assert not has_control_flow(import_model(BRANCH % "a = Sigmoid(x)"))


@pytest.mark.parametrize(
    ("branch", "reason"),
    [
        ("a = Concat<axis = 0>(x, x)", "differ in output shape"),
        ("rows = Tile(x, repeats) i = ArgMax<axis = 1, keepdims = 0>(x) a = Gather(rows, i)", "may fail"),
        (
            "n = Constant<value_ints = [400, 400]>() s = Expand(total, n) p = MatMul(s, s)"
            " m = ReduceMin(p) a = Add(x, m)",
            "multiply-adds",
        ),
    ],
)
def test_if_that_cannot_run_unconditionally_stays(branch, reason):
    result = rewrite(BRANCH % branch, convert_if_to_selection)
    assert not result.changed
    assert reason in result.why_not(convert_if_to_selection)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis = -1>(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis = 1>(x, sizes) e = SequenceErase(s) y = ConcatFromSequence<axis = 1>(e)",
        "n = Neg(x) s = SequenceConstruct(x, x) i = SequenceInsert(s, n, last) y = ConcatFromSequence<axis = 0>(i)",
        "s = SplitToSequence<axis = 1>(x) n = SequenceLength(s) f = Cast<to = 1>(n) y = Mul(x, f)",
        "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "s = SplitToSequence(x) r = ReduceSum<keepdims = 0>(x) p = Greater(r, half) i = Cast<to = 7>(p)"
        " y = SequenceAt(s, i)",
        """s = SplitToSequence(x) m = SequenceMap(s, half) <body = b (float[1, 5] e, float k) => (float[1, 5] o) {
            o = Mul(e, k) }> y = ConcatFromSequence<axis = 1>(m)""",
    ],
)
def test_sequence_operators_become_tensor_operators(nodes):
    constants = "int64 last = {-1}, int64 two = {2}, int64[3] sizes = {1, 3, 1}, float half = {0.5}"
    shape = "A" if "keepdims = 0>(x) y = SequenceAt" in nodes else "A, B"
    assert not has_control_flow(import_model(f"g (float[2, 5] x) => (float[{shape}] y) <{constants}> {{ {nodes} }}"))


def test_sequence_input_stays_on_the_host():
    text = "g (seq(float[2]) s) => (float[N] y, seq(float[2]) z) {"
    text += " y = ConcatFromSequence<axis = 0>(s) z = SequenceErase(s) }"
    nodes = compile_model(parse(text), "tidl").report.after.host_nodes
    assert any("the length of s is not known" in node.remedy for node in nodes)


def test_model_without_imported_operators_is_not_modified():
    assert not ImportOperators("tidl")(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")).modified
