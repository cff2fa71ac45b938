"""Resolves a target name, device name or target file path to a `Target`."""

import difflib
import importlib
import os
import pkgutil
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from patterns import InputError
from patterns.semantics.schemas import NEWEST_OPSET
from targets.target import OLDEST_OPSET, Family, Target

_ONNX = Target(name="onnx", evidence="the ONNX specification")
_NO_ACCELERATOR = Family("onnx", "No accelerator: fold, fuse and convert the opset", lambda *_: _ONNX)


@cache
def get_families() -> list[Family]:
    """Return every built-in target family. Each vendor's package lists its own in `FAMILIES`."""
    return [
        *(family for vendor in _list_vendor_packages() for family in _load_vendor_families(vendor)),
        _NO_ACCELERATOR,
    ]


def _list_vendor_packages() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]


def _load_vendor_families(vendor: str) -> list[Family]:
    return getattr(importlib.import_module(f"targets.{vendor}"), "FAMILIES", [])


def _get_candidate_families(name: str) -> list[Family]:
    """Return the families that `name` can refer to.

    A family that is named after its package is found without importing the other vendors' tables.
    """
    vendor_families = _load_vendor_families(name) if name in _list_vendor_packages() else [_NO_ACCELERATOR]
    return [family for family in vendor_families if family.name == name] or get_families()


def find_target(
    name: str | os.PathLike[str] | Target,
    *,
    device: str | None = None,
    sdk: str | None = None,
    opset: int | None = None,
) -> Target:
    """Return the target for `name`: a target, device or board name in any letter case, or a `.toml` path.

    `device` and `sdk` select a variant, and `opset` overrides the output opset.
    """
    if isinstance(name, Target):
        target = name
    elif is_target_file(name):
        from targets.from_file.reading import read_target

        target = read_target(Path(name), _find_builtin_target, device, sdk)
    else:
        target = _find_builtin_target(str(name), device, sdk)
    if opset is None:
        return target
    max_opset = target.newest_opset or target.opset or NEWEST_OPSET
    if not OLDEST_OPSET <= opset <= max_opset:
        raise InputError(
            f"--opset {opset} is not possible for {target.name}: choose from {OLDEST_OPSET} to {max_opset}"
        )
    return replace(target, opset=opset)


def is_target_file(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, os.PathLike) or name.lower().endswith(".toml") or os.sep in name


def _find_builtin_target(name: str, device: str | None, sdk: str | None) -> Target:
    """Return the variant of the built-in target `name` for `device` and `sdk`, or for the family's defaults."""
    names: dict[str, tuple[Family, str | None]] = {}
    for family in (candidates := _get_candidate_families(name)):
        names |= dict.fromkeys([family.name, *family.aliases], (family, None))
        names |= {alias: (family, device_name) for alias, device_name in _map_device_aliases(family).items()}
    family, implied_device = names[
        _resolve_name("target", name, names, displayed_names=[family.name for family in candidates])
    ]
    devices = _map_device_aliases(family)
    selected_device = (
        devices[_resolve_name(f"device for {family.name}", device, devices, family.devices)]
        if device
        else implied_device
    )
    if implied_device and selected_device != implied_device:
        raise InputError(f"-t {name} and --device {device} name different devices: give only one of them")
    device_name = selected_device or next(iter(family.devices), "")
    return _build_target(
        family.name, device_name, _resolve_sdk(family, str(sdk)) if sdk else family.get_default_sdk(device_name)
    )


def _resolve_sdk(family: Family, version: str) -> str:
    """Return the SDK of `family` for a release such as `9.2`, or for a tools version such as `09_02_06_00`.

    An SDK name with a third field covers the versions of its release up to that patch number.
    """
    fields = [int(number) for number in re.findall(r"\d{1,4}", version)]
    release = ".".join(map(str, fields[:2]))
    patches = [int(name.rpartition(".")[2]) for name in family.sdks if name.startswith(f"{release}.")]
    if covering_patches := [patch for patch in patches if len(fields) > 2 and fields[2] <= patch]:
        return f"{release}.{min(covering_patches)}"
    if release not in family.sdks:
        raise InputError(f"unknown SDK for {family.name}: {version}. {_format_choices(family.sdks)}")
    return release


@cache
def _build_target(name: str, device: str, sdk: str) -> Target:
    return next(family for family in _get_candidate_families(name) if family.name == name).build(device, sdk)


def _map_device_aliases(family: Family) -> dict[str, str]:
    """Return the canonical device name for each device name and alias of `family`."""
    return {alias: device for device, aliases in family.devices.items() for alias in (device, *aliases)}


def _resolve_name(
    description: str, requested: str, known_names: Mapping[str, object], displayed_names: Collection[str]
) -> str:
    """Return the key of `known_names` that matches `requested`, or raise an InputError that lists `displayed_names`."""
    by_normalized_name = {_normalize_name(name): name for name in known_names}
    if _normalize_name(requested) in by_normalized_name:
        return by_normalized_name[_normalize_name(requested)]
    nearest = difflib.get_close_matches(_normalize_name(requested), by_normalized_name, n=1)
    hint = f"Did you mean {by_normalized_name[nearest[0]]}? " if nearest else ""
    raise InputError(f"unknown {description}: {requested}. {hint}{_format_choices(displayed_names)}")


def _format_choices(names: Collection[str]) -> str:
    return f"Choose from: {', '.join(names)}" if names else "It has none to choose from: omit the option"


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
