"""Adds a mock of TI's providers to ONNX Runtime, with the preconditions and artifacts of the manual."""

import os
from pathlib import Path

import onnxruntime


class TidlSession(onnxruntime.InferenceSession):
    def __init__(self, path, settings, providers, provider_options):
        super().__init__(path, settings)
        options, self.provider = provider_options[0], providers[0]
        self.artifacts = Path(options["artifacts_folder"])
        self.remaining_frames = options.get("advanced_options:calibration_frames", 20)
        assert settings.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        assert options["tidl_tools_path"] in os.environ["LD_LIBRARY_PATH"]
        assert any(self.artifacts.iterdir()) == (self.provider == "TIDLExecutionProvider")

    def get_providers(self):
        return [self.provider, "CPUExecutionProvider"]

    def run(self, output_names, feeds):
        self.remaining_frames -= 1
        if self.provider == "TIDLCompilationProvider" and self.remaining_frames == 0:
            (self.artifacts / "tempDir").mkdir()
            (self.artifacts / "subgraph_0_tidl_net.bin").write_text("network")
            (self.artifacts / "allowedNode.txt").write_text("1\n2\n0\n1\n")
            (self.artifacts / "onnxrtMetaData.txt").write_text("numGraphNodes=3\n")
        return super().run(output_names, feeds)


onnxruntime.InferenceSession = TidlSession
onnxruntime.get_available_providers = lambda: ["TIDLExecutionProvider", "TIDLCompilationProvider"]
