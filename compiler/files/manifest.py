"""`manifest.json`: the parts of a split model, in execution order."""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir

from compiler.files.writing import compute_sha256
from patterns import InputError
from targets.quantization import TensorQuantization

MANIFEST_NAME, _FORMAT, _VERSION = "manifest.json", "npufit-split", 1
_PART_FILE = re.compile(r"\w[\w.-]*\.onnx((\.\d+)?\.data)?")


@dataclass(frozen=True)
class PixelDescription:
    """The options that describe an image input. The model applies `mean` and `std` itself."""

    format: str
    mean: list[float] | None
    std: list[float] | None
    image_fit: str


@dataclass(frozen=True)
class Port:
    """An input or output. A dynamic dimension is its symbolic name, or None. So is any field that is not known."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None
    role: str | None = None
    layout: str | None = None
    stride: int | None = None  # of a feature map, in pixels of the image that the network reads
    pixels: PixelDescription | None = None
    quantization: TensorQuantization | None = None

    @classmethod
    def from_value(cls, value: ir.Value) -> Self:
        dtype = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else None
        shape = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
        return cls(value.name or "", dtype, shape)

    def copy_description(self, described: "Port | None") -> "Port":
        """Return this port with the role, layout, stride, pixels and quantization of `described`, if there is one."""
        return replace(described, name=self.name, dtype=self.dtype, shape=self.shape) if described else self

    def to_value(self) -> ir.Value:
        type_ = None if self.dtype is None else ir.TensorType(ir.DataType[str(self.dtype).upper()])
        return ir.Value(name=self.name, type=type_, shape=None if self.shape is None else ir.Shape(self.shape))


@dataclass(frozen=True)
class Part:
    file: str
    device: str  # "accelerator" or "host"
    opset: int
    inputs: list[Port]
    outputs: list[Port]
    sha256: dict[str, str]  # the digests of `file` and of its external weights, by file name


@dataclass(frozen=True)
class Manifest:
    target: str
    inputs: list[Port]
    outputs: list[Port]
    parts: list[Part]
    host_nodes: list[str]
    int16_nodes: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}, indent=2) + "\n"


def read_manifest(directory: Path) -> Manifest:
    """Parse and validate the manifest in `directory`."""
    path = directory / MANIFEST_NAME
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}")
        if (version := fields["version"]) != _VERSION:
            raise InputError(f"{path} has version {version!r}, and this npufit reads {_VERSION}. Upgrade it")
        parts = [
            Part(
                part["file"],
                part["device"],
                part["opset"],
                *_parse_ports(part),
                dict(part.get("sha256", {})),
            )
            for part in fields["parts"]
        ]
        node_lists = [list(fields.get(key, ())) for key in ("host_nodes", "int16_nodes")]
        if invalid := [name for part in parts for name in (part.file, *part.sha256) if not _PART_FILE.fullmatch(name)]:
            raise InputError(f"{path} lists {invalid[0]}. A part must be an .onnx file in the same directory")
        return Manifest(fields["target"], *_parse_ports(fields), parts, *node_lists)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Give a directory that --split wrote") from None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or not npufit's: {cause}. Use --split with another directory") from None


def verify_digests(manifest: Manifest, directory: Path) -> None:
    """Raise `InputError` if a file in `directory` differs from its digest in `manifest`."""
    for name, expected in (item for part in manifest.parts for item in part.sha256.items()):
        try:
            actual = compute_sha256(directory / name)
        except OSError as error:
            raise InputError(f"cannot read {directory / name}: {error.strerror}. Compile again with --split") from None
        if actual != expected:
            raise InputError(
                f"{directory / name} does not match its SHA-256 in {MANIFEST_NAME}: it was modified, "
                "or is from another compilation. Compile again with --split"
            )


def _parse_ports(fields: dict[str, Any]) -> tuple[list[Port], list[Port]]:
    """Return the inputs and outputs in `fields`. Conversion to `ir.Value` rejects an invalid type or shape."""
    inputs, outputs = (
        [Port.from_value(Port(str(port["name"]), port["dtype"], port["shape"]).to_value()) for port in fields[key]]
        for key in ("inputs", "outputs")
    )
    return inputs, outputs
