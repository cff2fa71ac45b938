"""Axera's NPUs: the AX620 with Pulsar, and its successors with Pulsar2."""

from targets.axera.pulsar import create_ax620_target
from targets.axera.pulsar2 import create_ax630c_target, create_ax650_target
from targets.target import Family

FAMILIES = [
    Family(
        "ax620",
        "Axera AX620A and AX620U, with Pulsar",
        lambda device, sdk: create_ax620_target(device),
        aliases=["ax620a", "ax620u", "axera-pi"],
        devices={"half": [], "whole": []},
    ),
    Family(
        "ax630c",
        "Axera AX630C and AX620Q, with Pulsar2",
        lambda device, sdk: create_ax630c_target(device),
        aliases=["ax620e"],
        devices={"ax630c": [], "ax620q": []},
    ),
    Family(
        "ax650",
        "Axera AX650, with Pulsar2",
        lambda device, sdk: create_ax650_target(device),
        aliases=["ax650n", "ax650a"],
        devices={"npu3": [], "npu1": []},
    ),
]
