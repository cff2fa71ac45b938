"""Parses the log of `hb_mapper makertbin`."""

import re

from targets.toolchain import BuildResult, BuiltNode

# The columns are Node, ON, Subgraph, Type, Cosine Similarity, Threshold and DataType.
_NODE_ROW = re.compile(r"^(\S.*?) +(BPU|CPU) +(?:id\(\d+\)|--) +(\S+).*?(\S*) *$", re.MULTILINE)
_LATENCY = re.compile(r"INFO FPS=.*?latency = ([\d.]+) us")
# A record runs up to the next line with a timestamp.
_ERROR_RECORD = re.compile(r"^[\d ,:-]*ERROR[ :](.*?)(?=^\d{4}-\d\d-\d\d |\Z)", re.MULTILINE | re.DOTALL)
_ERROR_PREFIX = re.compile(r"\*\*\* ERROR-OCCUR-DURING .*? \*\*\*, error message:|The error model has been saved.*")
_STAGE = re.compile(r"INFO Start to (optimize|calibrate|quantize|compile) the")
_REMOVED_NODE = re.compile(r"INFO Node '(.*)' is removed")
_MAX_ERROR_RECORDS = 4


def parse_build_log(log: str) -> BuildResult:
    """Return the placement and latency in the `log` of a successful build."""
    nodes = [
        BuiltNode(name, op_type, device == "BPU", dtype) for name, device, op_type, dtype in _NODE_ROW.findall(log)
    ]
    latencies = [float(latency) for latency in _LATENCY.findall(log)]
    return BuildResult(
        nodes=nodes,
        subgraph_count=len(latencies),
        host_node_count=sum(not node.on_accelerator for node in nodes) if nodes else None,
        latency_us=sum(latencies) if latencies else None,
        log=log,
    )


def parse_removed_nodes(log: str) -> list[str]:
    """Return the names of the nodes that `remove_node_type` removed from the `.bin`."""
    return _REMOVED_NODE.findall(log)


def parse_error_log(log: str) -> str:
    """Return the first errors in the `log` of a failed build. The cause often follows a generic first one."""
    records = (" ".join(_ERROR_PREFIX.sub("", record).split()) for record in _ERROR_RECORD.findall(log))
    return "; ".join(list(dict.fromkeys(filter(None, records)))[:_MAX_ERROR_RECORDS])


def parse_stage(line: str) -> str | None:
    """Return the stage that a `line` of the log starts, such as "calibrating"."""
    return f"{match[1].removesuffix('e')}ing" if (match := _STAGE.search(line)) else None
