"""The options of TIDL's execution provider for a compiled model."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from patterns import Op
from targets.plan import ExecutionPlan
from targets.tidl.grouping import MAX_SUBGRAPHS, is_prequantized
from targets.tidl.tool import TidlTool
from targets.toolchain import ConfigRequest, FileContent, Toolchain

_MAX_NAME_BYTES = 500  # the importer's buffers hold 512, and a number may be appended to keep a name unique
_CONVERT_INPUTS_AND_OUTPUTS = 3
_ASYMMETRIC, _FREE_SCALE = 4, 0  # values of quantization_scale_type
# Layers whose output has the bit width of their input, whatever is requested for them.
_BIT_WIDTH_PRESERVING_OPS = {"Concat", "Elu", "HardSigmoid", "LeakyRelu", "MaxPool", "PRelu", "Sigmoid", "Tanh", "TopK"}
_SESSION_NOTE = (
    "Give TIDL's session graph_optimization_level = ORT_DISABLE_ALL, or ONNX Runtime rewrites the model first."
)
_DENY_LIST_NOTE = "Give TIDL the deny list of --vendor-config, or it may offload host nodes that it cannot compute."


@dataclass(frozen=True, kw_only=True)
class TidlProvider(Toolchain):
    """The compilation provider in TI's fork of ONNX Runtime."""

    is_symmetric_only: bool

    def create_tool(self) -> TidlTool:
        return TidlTool()

    def sanitize_name(self, name: str) -> str:
        """Replace commas and spaces, which split name lists, and `/duplicated`, which marks the importer's copies."""
        sanitized = re.sub(r"[,\s]", "_", name).replace("/duplicated", "_duplicated")
        return sanitized.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")

    def get_notes(self, plan: ExecutionPlan) -> list[str]:
        return [*[_DENY_LIST_NOTE] * bool(plan.host_fallbacks), _SESSION_NOTE]

    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        """Return a JSON object of provider options, which lacks only `tidl_tools_path`."""
        options = {
            "artifacts_folder": f"{request.model_path.stem}_artifacts",
            "tensor_bits": 8,
            "max_num_subgraphs": MAX_SUBGRAPHS,
            # Every host node, because TIDL would offload those that it computes wrongly.
            "deny_list:layer_name": ",".join(request.plan.host_fallbacks),
            "advanced_options:output_feature_16bit_names_list": ",".join(self._find_int16_outputs(request)),
            # Without the conversion layers, asymmetric outputs lose their zero point, or the importer crashes.
            "advanced_options:add_data_convert_ops": _CONVERT_INPUTS_AND_OUTPUTS,
            "advanced_options:prequantized_model": int(is_prequantized(request.model.graph)),
            "advanced_options:quantization_scale_type": _FREE_SCALE if self.is_symmetric_only else _ASYMMETRIC,
        }
        return {"": json.dumps({key: value for key, value in options.items() if value != ""}, indent=2) + "\n"}

    def _find_int16_outputs(self, request: ConfigRequest) -> list[str]:
        """Return the outputs of the int16 layers. TIDL knows a layer only by the name of its last output."""
        ops = {op.name: op for op in map(Op, request.model.graph)}
        int16_tensors = set(request.plan.int16_tensors)
        names: list[str] = []
        for group in reversed(request.plan.accelerator_groups):
            members = [ops[name] for name in group.nodes]
            outputs = [tensor.name for tensor in members[-1].outputs if tensor.name]
            if group.int16_nodes or not int16_tensors.isdisjoint(outputs):
                names += reversed(outputs)
                if any(op.type in _BIT_WIDTH_PRESERVING_OPS for op in members):
                    int16_tensors.update(tensor.name for op in members for tensor in op.inputs)
        return [name for name in reversed(names) if self.sanitize_name(name) == name]
