"""A detector with the head of YOLOv8, small enough to compile in a test."""

import numpy as np

from tests.small_models import build_model_from_text

BIN_COUNT, CLASS_COUNT, IMAGE_SIZE, STRIDES = 4, 3, 32, (8, 16)


def create_detector():
    """Return a model whose output is [1, 4 + CLASS_COUNT, anchors]: box centers and sizes in pixels, then scores."""
    cells = [(x, y, stride) for stride in STRIDES for y, x in np.ndindex(IMAGE_SIZE // stride, IMAGE_SIZE // stride)]
    x, y, strides = np.transpose(cells).astype(float)
    body = """
        p3 = Conv<strides=[8,8]>(images, stem); a3 = Relu(p3); p4 = Conv<strides=[2,2]>(a3, down); a4 = Relu(p4);
        box3 = Conv(a3, wb); cls3 = Conv(a3, wc); box4 = Conv(a4, wb); cls4 = Conv(a4, wc);
        level3 = Concat<axis=1>(box3, cls3); level4 = Concat<axis=1>(box4, cls4);
        flat3 = Reshape(level3, flat); flat4 = Reshape(level4, flat); all = Concat<axis=2>(flat3, flat4);
        bins, logits = Split<axis=1>(all, sizes); scores = Sigmoid(logits);
        sides = Reshape(bins, by_side); swapped = Transpose<perm=[0,2,1,3]>(sides); p = Softmax<axis=1>(swapped);
        mean = Conv(p, dfl); distances = Reshape(mean, by_distance); lt, rb = Split<axis=1>(distances);
        low = Sub(anchors, lt); high = Add(anchors, rb); sum = Add(low, high); center = Div(sum, two);
        size = Sub(high, low); grid_boxes = Concat<axis=1>(center, size); boxes = Mul(grid_boxes, strides);
        y = Concat<axis=1>(boxes, scores)"""
    return build_model_from_text(
        body,
        f"float[1,3,{IMAGE_SIZE},{IMAGE_SIZE}] images",
        stem=np.random.default_rng(1).normal(0, 0.05, (8, 3, 8, 8)),
        down=(8, 8, 2, 2),
        wb=(4 * BIN_COUNT, 8, 1, 1),
        wc=(CLASS_COUNT, 8, 1, 1),
        flat=[1, 4 * BIN_COUNT + CLASS_COUNT, -1],
        sizes=[4 * BIN_COUNT, CLASS_COUNT],
        by_side=[1, 4, BIN_COUNT, -1],
        dfl=np.arange(BIN_COUNT, dtype=float).reshape(1, -1, 1, 1),
        by_distance=[1, 4, -1],
        anchors=np.stack([x, y])[None] + 0.5,
        two=2.0,
        strides=strides,
    )
