import re
from pathlib import Path

import grimp
import networkx

import compiler
import npufit

ROOT = Path(__file__).parents[1]
PACKAGES = ["npufit", "compiler", "passes", "targets", "patterns"]


def test_no_module_imports_form_a_cycle():
    imports = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    edges = [
        (module, other) for module in imports.modules for other in imports.find_modules_directly_imported_by(module)
    ]
    assert len(edges) > 500
    assert [group for group in networkx.strongly_connected_components(networkx.DiGraph(edges)) if len(group) > 1] == []


def test_npufit_exports_all_compiler_names():
    assert all(getattr(npufit, name) is getattr(compiler, name) for name in compiler.__all__)


def test_only_the_partitioner_creates_execution_plans():
    assert find_sources(r"(?<!class )\b(ExecutionPlan|FusionGroup)\(") == {"passes/partitioning/planning.py"}


def find_sources(pattern):
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix() for path in sources if re.search(pattern, path.read_text())}


def test_private_onnx_ir_fields_are_used_in_one_module():
    fields = "uses|inputs|outputs|domain|op_type|const_value|is_graph_input|type|shape|dims|producer|attributes"
    assert find_sources(rf"(?<!self)\._({fields})\b") == {"patterns/graph/ir_compat.py"}


def test_metadata_is_accessed_through_typed_annotations():
    assert find_sources(r"\.meta\b(?!\.update\(|\))") == {"patterns/graph/annotations.py"}
