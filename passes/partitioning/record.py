"""The partition record: fields of the model that Netron shows and that IR version 6 has."""

import json
import re
from collections.abc import Sequence

import onnx_ir as ir

from targets import Partition

RECORD_KEY, RECORD_VERSION = "npufit.partitions", 1
_PREVIOUS_LABEL = re.compile(r"\Apartition \d+_(npu|host)(\n|\Z)")


def record_partitions(model: ir.Model, partitions: Sequence[Partition]) -> None:
    """List `partitions` in the metadata of `model`, and label each node's doc string. Replaces a previous record."""
    labels = {name: f"partition {partition.name}" for partition in partitions for name in partition.nodes}
    for node in model.graph:
        lines = labels.get(node.name or ""), _PREVIOUS_LABEL.sub("", node.doc_string or "")
        node.doc_string = "\n".join(filter(None, lines)) or None
    model.metadata_props.pop(RECORD_KEY, None)
    if partitions:
        listed = [{"name": each.name, "device": each.device, "nodes": len(each.nodes)} for each in partitions]
        model.metadata_props[RECORD_KEY] = json.dumps({"version": RECORD_VERSION, "partitions": listed})
