"""A mock of the vendor's runtime. Its quantization error is a factor on every output."""

import os

import numpy as np
import onnxruntime


class HB_ONNXRuntime:
    def __init__(self, model_file):
        self.session = onnxruntime.InferenceSession(model_file)
        self.input_names = [value.name for value in self.session.get_inputs()]

    def run(self, output_names, feeds):
        if path := os.environ.get("MOCK_FEEDS"):
            np.savez(path, **feeds)
            return [np.zeros(value.shape, "f") for value in self.session.get_outputs()]
        return [output * float(os.environ.get("MOCK_FACTOR", 1)) for output in self.session.run(output_names, feeds)]
