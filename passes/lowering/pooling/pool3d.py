"""Lowering of 3-D pools to 2-D pools."""

from passes.shared.window import get_window
from patterns import Builder, Op, Tensor, any_of, lowering, x


@lowering(any_of("MaxPool", "AveragePool")(x).named("pool"))
def pool3d_as_plane_then_depth(op: Builder, x: Tensor, pool: Op) -> Tensor:
    """Replace a 3-D MaxPool or AveragePool by a 2-D pool over height and width, and one over the depth."""
    depth_axis, height_axis, width_axis = get_window(pool, 3)
    batch, channels = x.shape[:2]
    attributes = {name: pool.attrs[name] for name in ("kernel_shape", "strides", "dilations")}
    y = op.reshape(x, (batch, channels * depth_axis.size, height_axis.size, width_axis.size))
    if not (height_axis.is_identity and width_axis.is_identity):
        y = op.like(
            pool, y, pads=pool.pads[1:3] + pool.pads[4:], **{name: values[1:] for name, values in attributes.items()}
        )
    y = op.reshape(y, (batch, channels, depth_axis.size, height_axis.output_size * width_axis.output_size))
    if not depth_axis.is_identity:
        pads = [pool.pads[0], 0, pool.pads[3], 0]
        y = op.like(pool, y, pads=pads, **{name: [values[0], 1] for name, values in attributes.items()})
    return op.reshape(y, pool.output.shape)
