"""Error-compensated weight rounding (Frantar et al., GPTQ, 2022) with bias correction (Nagel et al., 2019)."""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from compiler.quantization.parameters import QuantizationParams, compute_activation_params
from compiler.quantization.search.candidate import Candidate
from passes.quantization.channel_scales import can_absorb_scales
from patterns import Array, Op

_MAX_SAMPLE_COUNT = 24
_MAX_PATCH_COUNT = 256  # of each sample
_MAX_BLOCK_SIZE = 288  # errors are compensated within blocks of this many weights of a filter
_DAMPING = 0.02
_SCALE_FRACTIONS = (1, 0.7, 0.4, 0.2, 0.08, 0.02)
_MIN_VARIANCE_FRACTION = 1e-5


class PatchStatistics:
    """The mean and the block-diagonal covariance of the input patches of the 2-D `conv`."""

    def __init__(self, conv: Op) -> None:
        self._conv, self._random = conv, np.random.default_rng(0)
        self._size = math.prod(conv.inputs[1].shape[1:])
        self._block_count = math.ceil(self._size / _MAX_BLOCK_SIZE)
        self._block_size = math.ceil(self._size / self._block_count)
        shape = conv.group, self._block_count, self._block_size
        self._count, self._sums, self._noise_sums = 0, np.zeros(shape), np.zeros(shape)
        self._products = np.zeros((*shape, self._block_size), np.float32)
        self._origin: Array | None = None  # subtracted first, so that float32 holds a small variance of a large mean

    def add_sample(self, x: Array, params: QuantizationParams) -> None:
        """Add random patches of the input `x`, which is quantized with `params`."""
        exact = self._split_blocks(self._extract_patches(x))
        patches = params.fake_quantize(exact)
        self._noise_sums += (patches - exact).sum(2)
        if self._origin is None:
            self._origin = patches.mean(2, keepdims=True)
        patches -= self._origin
        self._count += patches.shape[2]
        self._sums += patches.sum(2)
        self._products += patches.swapaxes(2, 3) @ patches

    def round_weight(self, params: QuantizationParams) -> tuple[Array, Array]:
        """Return an int8-exact weight in the range of `params`, and the bias that restores the output's mean."""
        assert self._origin is not None
        conv, mean = self._conv, self._sums / self._count
        weight = conv.inputs[1].array
        covariance = self._products / self._count - mean[..., None] * mean[..., None, :]
        scales = np.broadcast_to(params.scale, len(weight)).reshape(conv.group, 1, -1, 1)
        exact = self._split_blocks(weight.reshape(conv.group, -1, self._size))
        if params.axis is not None:
            scales = _select_scales(exact, scales, np.einsum("...kk->...k", covariance))
        # Few patches leave the covariance uncertain, so it is shrunk toward its diagonal.
        rounded = _round_with_compensation(exact / scales, covariance, self._block_size / self._count) * scales
        mean += self._origin[:, :, 0]
        correction = np.einsum("gbok,gbk->go", exact - rounded, mean)
        correction -= np.einsum("gbok,gbk->go", exact, self._noise_sums / self._count)
        bias = correction.ravel() + (conv.inputs[2].array if len(conv.inputs) > 2 else 0)
        return rounded.swapaxes(1, 2).reshape(len(weight), -1)[:, : self._size].reshape(weight.shape), bias

    def _extract_patches(self, x: Array) -> Array:
        """Return patches of `x` in the shape [groups, patches, weights of a filter]."""
        conv = self._conv
        batch_size, _, height, width = conv.output.shape
        count = batch_size * height * width
        positions = self._random.choice(count, min(count, _MAX_PATCH_COUNT), replace=False)
        images, *coordinates = np.unravel_index(positions, (batch_size, height, width))
        rows, columns = (
            (start * stride - pad)[:, None] + np.arange(size) * dilation
            for start, stride, pad, size, dilation in zip(
                coordinates, conv.strides, conv.pads, conv.inputs[1].shape[2:], conv.dilations
            )
        )
        rows, columns = rows[:, :, None], columns[:, None]
        is_inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
        patches = x[images[:, None, None], :, rows % x.shape[2], columns % x.shape[3]] * is_inside[..., None]
        return np.asarray(np.moveaxis(patches, 3, 1).reshape(len(positions), conv.group, -1).swapaxes(0, 1))

    def _split_blocks(self, rows: Array) -> Array:
        """Return `rows` of [groups, rows, weights] in the shape [groups, blocks, rows, block size]."""
        padded = np.pad(rows, [(0, 0), (0, 0), (0, self._block_count * self._block_size - self._size)])
        return np.ascontiguousarray(padded.reshape(*rows.shape[:2], self._block_count, -1).swapaxes(1, 2))


def _select_scales(weights: Array, scales: Array, variances: Array) -> Array:
    """Return the fraction of `scales` that is best for each filter. Weights on inputs that hardly vary may saturate."""
    importance = (variances + _MIN_VARIANCE_FRACTION * variances.mean((1, 2), keepdims=True)).astype(np.float32)
    errors = []
    for fraction in _SCALE_FRACTIONS:
        scaled = weights / (scales * np.float32(fraction))
        noise = np.square(np.rint(scaled).clip(-127, 127) - scaled)
        errors.append((noise @ importance[..., None]).sum(1, keepdims=True) * fraction**2)
    return np.asarray(scales * np.take(_SCALE_FRACTIONS, np.argmin(errors, 0)), np.float32)


def _round_with_compensation(weights: Array, covariance: Array, shrinkage: float) -> Array:
    """Return integers near `weights`. The error of each column is spread over the later ones by `covariance`.

    The weights of the greatest magnitude, which set the vendor's scale, become -127 or 127.
    """
    size = weights.shape[-1]
    variances = np.einsum("...kk->...k", covariance).clip(0)
    damping = shrinkage * variances + _DAMPING * variances.mean(-1, keepdims=True) + 1e-20
    # With covariance = U D U^T and a unit upper triangular U, each column is corrected by the errors before it.
    factor = np.linalg.cholesky((covariance + damping[..., None] * np.eye(size))[..., ::-1, ::-1])[..., ::-1, ::-1]
    feedback = (factor / np.einsum("...kk->...k", factor)[..., None, :]).swapaxes(-1, -2).astype(np.float32)
    columns = np.ascontiguousarray(weights.swapaxes(-1, -2), np.float32)
    rounded, errors = np.rint(columns).clip(-127, 127), np.zeros_like(columns)
    for index in range(size):
        column = columns[..., index, :]
        corrected = column + (feedback[..., index, None, :index] @ errors[..., :index, :])[..., 0, :]
        np.copyto(rounded[..., index, :], np.rint(corrected).clip(-127, 127), where=np.abs(column) < 126.99)
        errors[..., index, :] = column - rounded[..., index, :]
    return rounded.swapaxes(-1, -2)


def round_weights(candidate: Candidate, promoted_nodes: Collection[str]) -> dict[str, tuple[Array, Array]]:
    """Return, by node name, a rounded weight and a corrected bias for each 2-D Conv whose weight is int8."""
    annotation, context = candidate.annotation, candidate.context
    bit_widths = annotation.assign_bit_widths(annotation.find_layers(promoted_nodes))
    params = compute_activation_params(annotation, candidate.ranges, bit_widths)
    statistics, consumers = {}, defaultdict(list)
    for layer in annotation.layers:
        conv = layer.ops[0]
        is_2d_conv = conv.type == "Conv" and conv.output.is_static and conv.output.rank == 4
        is_int8 = layer.activations and layer.weights and bit_widths[layer.weights[0]] == 8
        if is_2d_conv and is_int8 and can_absorb_scales(conv):
            statistics[layer.weights[0]] = PatchStatistics(conv)
            consumers[conv.input.name].append((statistics[layer.weights[0]], params[layer.activations[0]]))
    for index, feeds in enumerate(context.samples.select_evenly(_MAX_SAMPLE_COUNT) if statistics else (), start=1):
        context.options.progress(f"rounding weights: sample {index}")
        for name, array in candidate.meter.segments.iterate_tensors(feeds):
            for each, input_params in consumers.get(name, ()):
                each.add_sample(array, input_params)
    return {
        weight.consumer.name: each.round_weight(QuantizationParams.for_weight(weight.tensor.array, weight.axis, 8))
        for weight, each in statistics.items()
    }
