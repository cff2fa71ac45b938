import numpy as np
import onnx

from compiler import compile_model
from compiler.testing import parse


def count_rewrites_with_consumer(consumer):
    """Return the rewrite counts for a Conv of a Concat whose result `c` is used by the node `consumer`."""
    model = parse(f"""g (float[1,48,56,56] a, float[1,48,56,56] b, float[1,256,56,56] skip) => (float[1,256,56,56] y) {{
        left = Tanh(a) right = Tanh(b) joined = Concat<axis=1>(left, right) c = Conv(joined, w) {consumer} }}""")
    weights = np.random.default_rng(0).standard_normal((256, 96, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return compile_model(model, "bayes-e", verify=False).report.count_rewrites()


def test_alternative_is_rejected_if_it_would_unfuse_its_consumer():
    assert count_rewrites_with_consumer("y = Mul(c, skip)")["fold_concat_into_conv"]
    assert not count_rewrites_with_consumer("y = Add(c, skip)")["fold_concat_into_conv"]
