"""`hb_mapper` behind the `Toolchain` interface."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from targets.horizon.hb_mapper.config import can_convert_color, generate_files, supports_uint8_input
from targets.horizon.hb_mapper.tool import HbMapperTool
from targets.input_format import InputFormat
from targets.toolchain import ConfigRequest, FileContent, Toolchain


@dataclass(frozen=True, kw_only=True)
class HbMapper(Toolchain):
    """The post-training quantization flow of `hb_mapper makertbin` for the BPU generation `march`."""

    requires_plain_interface = True
    can_check_model = True
    supports_quantized_outputs = True
    config_suffix = ".yaml"
    optimize_levels = ("O0", "O1", "O2", "O3")

    march: str

    def create_tool(self) -> HbMapperTool:
        return HbMapperTool(march=self.march)

    def sanitize_name(self, name: str) -> str:
        """Replace semicolons and quotes, which the yaml's lists cannot hold, and spaces, which split the log's rows."""
        return re.sub(r"""[\s;'"]""", "_", name)

    def supports_input_stage(self, input_format: InputFormat) -> bool:
        return supports_uint8_input(input_format, self.march) and can_convert_color(input_format)

    def can_absorb_cast(self, dtype: ir.DataType, input_format: InputFormat | None) -> bool:
        """The tool cannot build uint8, bool or int64 inputs. The `.bin` takes an image as bytes, others as floats."""
        if input_format is None:
            return dtype in (ir.DataType.BOOL, ir.DataType.INT64)
        return not input_format.is_nv12 and supports_uint8_input(input_format, self.march)

    def get_input_dtype(self, dtype: ir.DataType) -> ir.DataType:
        """The tool calibrates only on samples of the input's own type, and has no `cal_data_type` for 64 bits."""
        return ir.DataType.FLOAT if dtype.is_floating_point() else ir.DataType.INT32

    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        return generate_files(request, self.march)
