"""Texas Instruments TIDL: the C7x processor and its matrix unit, behind TI's fork of ONNX Runtime."""

from patterns import InputError
from targets.placement import PlacementModel
from targets.quantization import QuantizationSpec
from targets.target import Family, Target
from targets.tidl import fusion_patterns, grouping, table
from targets.tidl.cost import TidlCost
from targets.tidl.devices import DEVICES, get_operator_table
from targets.tidl.sdks import SDKS
from targets.tidl.toolchain import TidlProvider


def create_tidl_target(device_name: str, sdk_name: str) -> Target:
    """Return the TIDL target for a key of `DEVICES` and a key of `SDKS`."""
    device, sdk = DEVICES[device_name], SDKS[sdk_name]
    if sdk_name not in device.sdks:
        raise InputError(
            f"TI has no SDK {sdk_name} for {device_name}. Choose from {', '.join(device.sdks)}: "
            "the newest that is not newer than yours"
        )
    unfused = ["PixelShuffle"] if device.has_small_mma else []
    return Target(
        name="tidl",
        variant=f"{device_name.upper()}, SDK {sdk_name}",
        opset=17,
        newest_opset=sdk.newest_opset,
        ops=get_operator_table(device, sdk_name),
        every_tensor=table.EVERY_TENSOR,
        every_node=table.EVERY_NODE,
        fused={name: pattern for name, pattern in sdk.fused.items() if name not in unfused},
        fused_until_opset=fusion_patterns.MAX_OPSET_BY_PATTERN,
        layers=fusion_patterns.LAYERS,
        placement=PlacementModel(
            required_parameters=table.REQUIRED_PARAMETERS, group_subgraphs=grouping.group_subgraphs
        ),
        quantization=QuantizationSpec(symmetric=device.is_symmetric_only),
        cost=TidlCost(mma_width=32, macs_per_us=5e5) if device.has_small_mma else TidlCost(macs_per_us=2e6),
        evidence=f"{sdk.evidence}; TI's compiler has not been run",
        toolchain=TidlProvider(is_symmetric_only=device.is_symmetric_only),
    )


FAMILIES = [
    Family(
        "tidl",
        "Texas Instruments C7x and MMA",
        create_tidl_target,
        devices={name: device.aliases for name, device in DEVICES.items()},
        sdks=list(SDKS),
        default_sdks={name: device.sdks[0] for name, device in DEVICES.items()},
    )
]
