"""Lowerings of DFT and STFT to products with the Fourier basis."""

import math

import numpy as np

from passes.shared.selection import MAX_SLICE_COUNT
from patterns import Array, Builder, Op, Tensor, lowering, require, x
from patterns.ops import DFT, STFT

_MAX_BASIS_ELEMENTS = 1 << 23  # enough for frames of 2,048 real samples
# Unless the length is a power of two, ONNX Runtime's error grows with the bin index. Above this count, a correct result
# fails verification.
_MAX_NON_POWER_OF_TWO_BINS = 256


def _compute_dft_basis(
    length: int, sample_count: int, component_count: int, bin_count: int, *, inverse: bool = False
) -> Array:
    """Return the real coefficients of a DFT of `length` points.

    The shape is (sample_count, component_count, bin_count, 2). A component is the real or imaginary part of a sample,
    and the last axis is the real or imaginary part of a bin.
    """
    require(
        0 < sample_count * component_count * bin_count * 2 <= _MAX_BASIS_ELEMENTS,
        "the basis would be empty, or too large",
    )
    require(
        length.bit_count() == 1 or bin_count <= _MAX_NON_POWER_OF_TWO_BINS,
        "the length is not a power of two, and there are too many bins",
    )
    phases = np.outer(np.arange(sample_count), np.arange(bin_count)) % length / length
    exponentials = np.exp(2j * np.pi * phases) / length if inverse else np.exp(-2j * np.pi * phases)
    components = exponentials[:, None] * np.array([[1], [1j]])[:component_count]
    return np.stack([components.real, components.imag], axis=-1)


@lowering(DFT(x, ...).named("dft"))
def dft_as_matmul(op: Builder, x: Tensor, dft: Op) -> Tensor:
    """Replace DFT by one real MatMul over the interleaved real and imaginary parts."""
    axis, component_count = (-2 if dft.axis is None else dft.axis) % x.rank, x.dim(-1)
    is_half_spectrum = dft.onesided and dft.inverse
    length = dft.dft_length or (2 * (x.dim(axis) - 1) if is_half_spectrum else x.dim(axis))
    # ONNX Runtime's result has an error of 3e-4 for other lengths.
    require(length.bit_count() == 1, "the length is not a power of two")
    onesided_length, sample_count = length // 2 + 1, min(x.dim(axis), length)
    # Runtimes differ in how they truncate and pad it.
    require(not is_half_spectrum or x.dim(axis) == onesided_length, "the one-sided spectrum is truncated or padded")
    basis = _compute_dft_basis(
        length,
        sample_count,
        component_count,
        onesided_length if dft.onesided and not dft.inverse else length,
        inverse=dft.inverse,
    )
    if is_half_spectrum:  # each bin also represents its conjugate, except the DC and Nyquist bins
        basis = basis[..., :1] * np.where(2 * np.arange(sample_count) % length, 2, 1).reshape(-1, 1, 1, 1)
    copied_dims = [0] * (x.rank - 2)
    rows = op.Reshape(
        op.move_axis(op.slice(x, axis, 0, sample_count), axis, -2), [*copied_dims, sample_count * component_count]
    )
    spectrum = rows @ basis.reshape(sample_count * component_count, -1)
    return op.move_axis(op.Reshape(spectrum, [*copied_dims, *basis.shape[2:]]), -2, axis)


def _compute_frame_basis(x: Tensor, stft: Op) -> Array:
    """Return the DFT basis of one frame of `stft`, multiplied by its window."""
    length = len(stft.window) if stft.window else stft.frame_length or x.dim(1)
    basis = _compute_dft_basis(length, length, x.dim(2), length // 2 + 1 if stft.onesided else length)
    return np.asarray(basis * np.reshape(stft.window or 1, (-1, 1, 1, 1)))


def _extract_frames(op: Builder, x: Tensor, length: int, step: int) -> Tensor:
    """Return the frames of `length` elements that start every `step` elements of the [batch, size] signal `x`.

    The signal is reshaped into hops of `step` elements, and each frame concatenates consecutive hops.
    """
    (batch, size), hops_per_frame = x.shape, math.ceil(length / step)
    frame_count = (size - length) // step + 1
    require(frame_count > 0, "the signal is shorter than a frame")
    padded_size = (frame_count + hops_per_frame - 1) * step
    x = op.Pad(x, [0, 0, 0, padded_size - size]) if padded_size > size else op.slice(x, 1, 0, padded_size)
    hops = op.reshape(x, (batch, padded_size // step, step))
    if hops_per_frame > MAX_SLICE_COUNT:
        gathered = op.Gather(hops, np.add.outer(np.arange(frame_count), np.arange(hops_per_frame)).ravel(), axis=1)
        frames = op.reshape(gathered, (batch, frame_count, hops_per_frame * step))
    else:
        frames = op.concat([op.slice(hops, 1, offset, offset + frame_count) for offset in range(hops_per_frame)], 2)
    return op.slice(frames, 2, 0, length)


@lowering(STFT(x, ...).named("stft"))
def stft_as_matmul(op: Builder, x: Tensor, stft: Op) -> Tensor:
    """Replace STFT by a MatMul of the signal's frames with the windowed DFT basis."""
    signal, basis = op.reshape(x, (x.dim(0), x.dim(1) * x.dim(2))), _compute_frame_basis(x, stft)
    length, component_count, bin_count, _ = basis.shape
    spectra = _extract_frames(op, signal, length * component_count, stft.frame_step * component_count) @ basis.reshape(
        length * component_count, -1
    )
    return op.reshape(spectra, (*spectra.shape[:2], bin_count, 2))


@lowering(STFT(x, ...).named("stft"))
def dynamic_stft_as_conv(op: Builder, x: Tensor, stft: Op) -> Tensor:
    """Replace an STFT of a dynamic-length signal by a strided Conv whose filters are the windowed DFT basis."""
    # A static signal uses `stft_as_matmul`: no accelerator supports this stride, and lowering it is a long search.
    require(not x.is_static, "the signal has a static shape")
    basis = _compute_frame_basis(x, stft)
    length, component_count, bin_count, _ = basis.shape
    spectra = op.Conv(
        op.transpose(x, (0, 2, 1)), basis.reshape(length, component_count, -1).T, strides=[stft.frame_step]
    )
    return op.Reshape(op.transpose(spectra, (0, 2, 1)), (0, 0, bin_count, 2))
