"""The thresholds of the mask rules. docs/quantization.md states the assumptions that follow from them."""

import numpy as np

FLOAT_MAX = float(np.finfo(np.float32).max)

MAX_MASK_VALUE = -1e3  # a term above this is a bias, which is quantized with the scores
MAX_ABSORBING_VALUE = -0.99e30  # at or below this, `score + value == value` in float32
UNIT_ROUNDOFF = 2.0**-24  # of float32, and the smallest nonzero magnitude of `1 - x`

SCORE_MARGIN = 24.0  # a score this far below another gets 4e-11 of its weight
RELATIVE_MARGIN = 2.0**-16  # of a score's magnitude, for scores so large that they absorb SCORE_MARGIN
CLAMPED_MASK_VALUE = -100.0  # the largest magnitude that a rule writes into a constant mask

# A mask of unknown structure is divided by OPAQUE_SCALE, so that minus infinity can be clipped to a value of its own.
OPAQUE_SCALE = -8.0
MAX_OPAQUE_LEVEL = 2.0**126
MAX_SCORE = 2.0**100  # replaces infinite scores and larger mask values, so that their differences are finite

MAX_ANALYZED_NODES = 96  # for each Softmax
