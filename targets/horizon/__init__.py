"""Horizon Robotics and D-Robotics BPUs, through the post-training quantization flow of `hb_mapper`."""

from targets.horizon.bayes import BAYES, BAYES_E
from targets.horizon.bernoulli2 import BERNOULLI2
from targets.target import Family

FAMILIES = [
    Family("bayes-e", "D-Robotics BPU of the X5", lambda *_: BAYES_E, ["x5", "rdk-x5", "rdk-x5-module", "b25e"]),
    Family("bayes", "Horizon BPU of the J5 and RDK Ultra", lambda *_: BAYES, ["j5", "journey5", "rdk-ultra"]),
    Family(
        "bernoulli2",
        "Horizon BPU of the X3 and J3",
        lambda *_: BERNOULLI2,
        ["x3", "j3", "xj3", "journey3", "rdk-x3", "rdk-x3-module"],
    ),
]
