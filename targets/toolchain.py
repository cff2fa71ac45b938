"""The interface to a vendor's toolchain: its config files, and the result of running it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from patterns import Array, InputError
from targets.input_format import InputFormat
from targets.plan import ExecutionPlan
from targets.process import ToolOutput, ToolRunner, find_executable
from targets.quantization import Range, TensorQuantization

# A callable is evaluated when its file is written, and may return the bytes in chunks.
MAX_CALIBRATION_SAMPLE_COUNT = 100  # the calibration set size that vendors recommend
FileContent: TypeAlias = str | bytes | Callable[[], bytes | Iterable[bytes]]
CONFIG_NAME = "config"  # in a build directory, followed by `Toolchain.config_suffix`
MODEL_FILE = "model.onnx"  # the compiled model in a build directory


@dataclass(frozen=True, kw_only=True)
class ConfigRequest:
    """What a vendor config is generated from. A toolchain reads it, and changes nothing."""

    model: ir.Model  # the model that the vendor's tool loads, at the target's opset
    plan: ExecutionPlan
    model_path: Path  # of `model`, relative to the config file
    config_path: Path  # of the main config file: absolute, or relative to the working directory
    input_names: Mapping[str, str]  # for each input of `model`, its name in the compiled model, in `plan` and `samples`
    ranges: Mapping[str, Range] = field(default_factory=dict)
    samples: Sequence[Mapping[str, Array]] = ()  # calibration inputs
    timing_only: bool = False  # skip calibration: the build is valid only for measuring latency
    quantized_outputs: bool = False  # it requires `Toolchain.supports_quantized_outputs`
    optimize_level: str | None = None  # one of `Toolchain.optimize_levels`, or None for the default

    @property
    def config_name(self) -> str:
        return self.config_path.name


def convert_sample(sample: Array, dtype: npt.DTypeLike, input_name: str) -> Array:
    """Return `sample` as `dtype`. Raise `InputError` if that is an integer type which cannot hold its values."""
    converted = sample.astype(dtype)
    if converted.dtype.kind in "iu" and not np.array_equal(converted, sample):
        raise InputError(
            f"a sample of input {input_name} does not fit {converted.dtype}, which the vendor's tool takes"
        )
    return converted


class BuiltNode(NamedTuple):
    """A node in the report of the vendor's tool, which may shorten, fuse or add names."""

    name: str
    op_type: str
    on_accelerator: bool
    dtype: str  # of its input, as the vendor's tool prints it


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What a vendor's compiler produced and reported. A value that the tool does not report is None or empty."""

    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by path in the build directory
    nodes: Sequence[BuiltNode] = field(default=(), repr=False)
    subgraph_count: int | None = None
    host_node_count: int | None = None
    latency_us: float | None = None  # the vendor's estimate, without CPU time
    cycle_count: int | None = None  # the estimate of a tool that does not convert it to a time
    # By name, the outputs that the board's file returns as integers.
    output_quantization: Mapping[str, TensorQuantization] = field(default_factory=dict, repr=False)
    log: str = field(default="", repr=False)

    @property
    def host_nodes(self) -> list[BuiltNode]:
        return [node for node in self.nodes if not node.on_accelerator]


@dataclass(frozen=True, kw_only=True)
class VendorTool(ABC):
    """How to run a vendor's compiler and its quantized model.

    The caller writes the returned files to an empty directory, which is the working directory of the `ToolRunner`.
    There, the main config is `CONFIG_NAME` with `Toolchain.config_suffix`.
    A method that runs the tool raises `ToolError` if it fails.
    """

    name: ClassVar[str]
    executable_name: ClassVar[str]
    install_hint: ClassVar[str]
    was_run: ClassVar[bool] = False  # whether this class was tested with the real tool, and not only with a mock
    # Glob patterns of the files that the board needs, and of the other files that `BuildResult.files` keeps.
    board_file_patterns: ClassVar[Sequence[str]]
    kept_file_patterns: ClassVar[Sequence[str]] = ()
    board_file_suffix: ClassVar[str]  # with ".tar", the board's files are archived
    quantized_model_path: ClassVar[str | None] = None
    loads_host_nodes: ClassVar[bool] = True  # otherwise, its model starts after the input stages

    def find_executable(self, directory: Path | None) -> Path:
        """Return the tool's path in `directory`, or else on `PATH`. Raise `InputError` with the install command."""
        if (executable := find_executable(self.executable_name, directory)) is None:
            location = "on PATH" if directory is None else f"in {directory} or {directory / 'bin'}"
            raise InputError(f"cannot find {self.executable_name} {location}. {self.install_hint}")
        return executable

    def list_installed_files(self, executable: Path) -> Iterable[Path]:
        """Return the files whose sizes and modification times identify the installed version, for the cache."""
        return [executable]

    def generate_build_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        """Return the files that a build needs besides the model and its config. Raise `InputError` if it cannot run."""
        return {}

    def get_notes(self, request: ConfigRequest) -> list[str]:
        """Return what a user must know to interpret the result of building `request`."""
        return []

    def generate_check_config(self, model: ir.Model, model_path: Path) -> str:
        """Return a config that builds any `model` without calibration. It requires `Toolchain.can_check_model`."""
        raise NotImplementedError

    @abstractmethod
    def parse_progress(self, line: str) -> str | None:
        """Return the name of the stage that a `line` of the tool's output starts, if any."""

    @abstractmethod
    def run_build(self, runner: ToolRunner, model_path: Path) -> ToolOutput:
        """Run the compiler on the config, and on the model at the relative `model_path`."""

    @abstractmethod
    def parse_error(self, log: str) -> str:
        """Return the error message in the `log` of a failed build, or "" if it has none."""

    @abstractmethod
    def parse_result(self, log: str, files: Mapping[str, bytes]) -> BuildResult:
        """Return the result of a successful build, from its `log` and its kept `files`."""

    @abstractmethod
    def generate_inference_files(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        """Return the files that `run_inference` needs for `request.samples`, besides `BuildResult.files`."""

    @abstractmethod
    def run_inference(self, runner: ToolRunner, request: ConfigRequest) -> Iterable[Sequence[Array]]:
        """Return the quantized model's outputs for each of `request.samples`, in the order of the model's outputs."""


@dataclass(frozen=True, kw_only=True)
class Toolchain(ABC):
    """A vendor's compiler: what it requires of a model file, its config, and the `VendorTool` that runs it."""

    # Whether the config passes tensor ranges. Otherwise the tool calibrates by itself.
    accepts_ranges: ClassVar[bool] = False
    # Whether the tool loads only an `.onnx` file without input conversions and unused inputs, whose graph and input
    # names pass `sanitize_name`. See `passes.legalization.vendor_model`.
    requires_plain_interface: ClassVar[bool] = False
    # Whether `VendorTool.generate_check_config` is implemented.
    can_check_model: ClassVar[bool] = False
    # Whether the config can make the board's file return its outputs without dequantizing them.
    supports_quantized_outputs: ClassVar[bool] = False
    config_suffix: ClassVar[str] = ".json"
    optimize_levels: ClassVar[Sequence[str]] = ()

    # By operator type, the attributes that the tool rejects even at their default value.
    omitted_attributes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def create_tool(self) -> VendorTool | None:
        """Return the interface that runs the compiler, or None if npufit only writes its config."""
        return None

    def sanitize_name(self, name: str) -> str:
        """Return the nearest node or tensor name to `name` that the tool can handle."""
        return name

    def supports_input_stage(self, input_format: InputFormat) -> bool:
        """Return whether the config can make the accelerator compute `input_format.preprocess`."""
        return False

    def can_absorb_cast(self, dtype: ir.DataType, input_format: InputFormat | None) -> bool:
        """Return whether the config replaces the Cast to float of an input with `dtype` and `input_format`."""
        return False

    def get_input_dtype(self, dtype: ir.DataType) -> ir.DataType:
        """Return the type in which the board's file takes an input of `dtype`, unless the config absorbs its Cast."""
        return dtype

    def get_notes(self, plan: ExecutionPlan) -> list[str]:
        """Return what a user must know to run the tool on a model with `plan`."""
        return []

    @abstractmethod
    def generate_config(self, request: ConfigRequest) -> Mapping[str, FileContent]:
        """Return the config files: the main one under the key "", and the others by a suffix for its name."""
