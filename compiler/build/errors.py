"""Reports a failure of the vendor's tool in terms of the source model."""

import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from compiler.reporting.report import Report
from compiler.reporting.survey import GraphNode
from patterns import CompileError
from targets.process import ToolError, ToolTimeoutError

_MAX_MESSAGE_LENGTH = 600
_NAME_TOKEN = re.compile(r"[^\s,;'\"`()\[\]{}<>]+")
# A name without digits or punctuation could be a word of the message, unless it is quoted or labeled.
_PLAIN_WORD = re.compile(r"[A-Za-z]+|\d+")
_LABELED_WORD = re.compile(r"""(?i:\b(?:name|node|layer|op|tensor)\W{1,3}|['"`])(?=(\w+))""")


class BuildError(CompileError):
    """The vendor's tool failed, or its result fails a requirement. `source_node` is the node that its error names."""

    def __init__(self, message: str, log: str = "", source_node: str | None = None) -> None:
        super().__init__(message)
        self.log, self.source_node = log, source_node
        self.report: Report | None = None  # of the compilation, and of the build if it finished


def map_source_nodes(model: ir.Model, nodes: Iterable[GraphNode] = ()) -> dict[str, str]:
    """Return the source node for the name of each node of `model`, and of each node's outputs.

    `nodes` has the origins of a compiled model's nodes. Any other node is its own source.
    """
    origins = {node.name: node.origin for node in nodes}
    by_node = {node.name: origins.get(node.name, node.name) for node in model.graph if node.name}
    by_output = {value.name: by_node[node.name] for node in model.graph if node.name for value in node.outputs}
    return {name: source for name, source in by_output.items() if name} | by_node


def find_source_node(text: str, source_nodes: Mapping[str, str]) -> str | None:
    """Return the source node of the first name in `text`. The tool may have added a prefix or suffix with `_`."""
    labeled = set(_LABELED_WORD.findall(text))
    for token in _NAME_TOKEN.findall(text):
        token = token.rstrip(".:")
        boundaries = [match.start() for match in re.finditer("[_:=]", token)]
        starts, ends = [0, *(index + 1 for index in boundaries)], [*boundaries, len(token)]
        for name in sorted((token[start:end] for start in starts for end in ends), key=len, reverse=True):
            if name in source_nodes and (name in labeled or not _PLAIN_WORD.fullmatch(name)):
                return source_nodes[name]
    return None


def create_build_error(tool_name: str, error: ToolError, source_nodes: Mapping[str, str]) -> BuildError:
    """Return the error for a failed run, with the source node that its message names and the options to try."""
    text = str(error)
    if isinstance(error, ToolTimeoutError):
        return BuildError(f"{tool_name} was stopped: {text}. Raise --timeout", error.log)
    text = text[:_MAX_MESSAGE_LENGTH]
    if (node := find_source_node(text, source_nodes)) is None:
        return BuildError(f"{tool_name} failed: {text}", error.log)
    message = f"{tool_name} failed at source node {node}: {text.rstrip('.')}. Try --keep-on-host or --outputs there"
    return BuildError(message, error.log, node)
