from compiler import compile_model
from compiler.testing import parse

CONSTANT_ON_THE_LEFT = """g (float[1,2,3,4] x) => (float[1,2,2,4] y) <float[2,3] w = {1,2,3,4,5,6}> {
    product = MatMul(w, x)
    y = Sigmoid(product)
}"""


def test_constant_left_matmul_operand_becomes_the_right_operand():
    result = compile_model(parse(CONSTANT_ON_THE_LEFT), "bayes-e")
    assert not result.report.after.host_nodes
    assert not any(node.inputs[0].is_initializer() for node in result.model.graph)


def test_large_resize_uses_dense_matrices_only_on_the_bpu():
    model = parse("""g (float[1,3,701,1201] x) => (float[1,3,224,224] y) <int64[4] sizes = {1,3,224,224}> {
        y = Resize<mode="cubic", antialias=1>(x, , , sizes) }""")
    assert compile_model(model, "bayes-e").report.count_rewrites()["resize_as_large_matmuls"]
    assert compile_model(model, "tidl", verify=False).report.count_rewrites()["resize_as_bands"]


def test_first_axis_above_the_batch_limit_is_lowered():
    model = parse("""g (float[5120,8] x) => (float[5120,8] y) <int64[1] last = {1}> {
        t = Tanh(x) total = ReduceSum(t, last) d = Sub(t, total) y = Tanh(d) }""")
    report = compile_model(model, "bayes-e").report
    assert [node.op for node in report.before.host_nodes] == ["Tanh", "ReduceSum", "Sub", "Tanh"]
    assert not report.after.host_nodes
