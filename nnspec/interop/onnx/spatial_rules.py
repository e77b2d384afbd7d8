"""The import of convolutions, poolings and reductions. ONNX images have channels first, the graph's last."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from nnspec.interop.onnx.affine_tensor import AffineTensor
from nnspec.interop.onnx.folding import UnsupportedNodeError, validate_size
from nnspec.interop.onnx.nodes import Attributes
from nnspec.interop.onnx.terms import is_nonzero
from nnspec.ir.ops.nonlinear import LayerNorm
from nnspec.ir.ops.spatial import AveragePool, Conv2d, MaxPool
from nnspec.ir.windows import ImageShape, Window
from nnspec.verification.bounds.boxes import FloatArray

REDUCTIONS = frozenset({"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"})


def import_convolution(
    x: AffineTensor, attributes: Attributes, weights: FloatArray, bias: FloatArray | None = None
) -> AffineTensor:
    """Convolve `x` `[1, channels, *lengths]` with `weights` `[filters, channels // group, *kernel_shape]`."""
    image, groups = _to_image(x), attributes.get("group", 1)
    window = _read_window(ImageShape(*image.shape), weights.shape[2:], attributes)
    image, window = _absorb_zero_padding(image, window)
    kernel = weights.reshape(*weights.shape[:2], *window.size).transpose(2, 3, 1, 0)
    shape, filter_count = ImageShape(*image.shape), len(weights)
    bias = np.zeros(filter_count) if bias is None else bias
    output_shape = (*window.get_output_shape(shape)[:2], filter_count)
    if groups == 1 and window._replace(strides=(1, 1)) == Window(shape[:2]):  # It is a dense layer.
        name = x.builder.add_product(image.flat_selection, kernel.reshape(-1, filter_count))
        output = AffineTensor.from_node(x.builder, name, output_shape).add_constant(bias)
    else:
        op_type = partial(Conv2d, shape, window, groups=groups)
        name = x.builder.add_convolution(op_type, image.materialize_node(), kernel, bias)
        output = AffineTensor.from_node(x.builder, name, output_shape)
    return _from_image(output, len(x.shape))


def import_transposed_convolution(
    x: AffineTensor, attributes: Attributes, weights: FloatArray, bias: FloatArray | None = None
) -> AffineTensor:
    """Insert zeros between the pixels, and convolve with the mirrored `weights`.

    They have the shape `[channels, filters // group, *kernel_shape]`.
    """
    if "output_shape" in attributes or attributes.get("auto_pad", b"NOTSET") != b"NOTSET":
        raise UnsupportedNodeError("it needs explicit `pads`, in place of `auto_pad` or `output_shape`")
    rank, groups = weights.ndim - 2, attributes.get("group", 1)
    strides, dilations = (attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    pads, extensions = (attributes.get(key, [0] * 2 * rank) for key in ("pads", "output_padding"))
    numbers = np.arange(1, x.size + 1).reshape(x.shape)  # From 1, so that 0 marks an inserted zero.
    for axis, (length, size) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
        stride, reach = strides[axis], (size - 1) * dilations[axis]
        start, stop = (
            pads[axis] - reach,
            (length - 1) * stride + 1 + reach - pads[rank + axis] + extensions[axis],
        )
        validate_size(numbers.size // length * (stop - start))
        indices, remainders = np.divmod(np.arange(start, stop), stride)
        is_pixel = (remainders == 0) & (indices >= 0) & (indices < length)
        numbers = numbers.take(indices, 2 + axis, mode="clip") * is_pixel.reshape(
            -1, *[1] * (rank - 1 - axis)
        )
    by_group = np.flip(weights, tuple(range(2, weights.ndim))).reshape(groups, -1, *weights.shape[1:])
    kernel = by_group.swapaxes(1, 2).reshape(-1, len(weights) // groups, *weights.shape[2:])
    return import_convolution(
        x.gather_elements(numbers - 1), {"group": groups, "dilations": dilations}, kernel, bias
    )


def import_pooling(operator: str, x: AffineTensor, attributes: Attributes) -> AffineTensor:
    """Apply `MaxPool` or `AveragePool` to `x` `[1, channels, *lengths]`."""
    image = _to_image(x)
    shape = ImageShape(*image.shape)
    declared = _read_window(shape, attributes["kernel_shape"], attributes)
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        _validate_automatic_padding(shape, declared)
    window = _extend_to_ceiling(shape, declared) if attributes.get("ceil_mode") else declared
    counts_padding = bool(attributes.get("count_include_pad"))
    op = MaxPool(shape, window) if operator == "MaxPool" else AveragePool(shape, window, counts_padding)
    name = x.builder.add_op(op, image.materialize_node())
    output = AffineTensor.from_node(x.builder, name, window.get_output_shape(shape))
    if counts_padding and window != declared:  # The divisor counts the declared padding, not its extension.
        padded = np.pad(np.ones((1, *shape[:2], 1)), ((0, 0), *declared.padding, (0, 0)), constant_values=1)
        vertical, horizontal = (
            (0, new[1] - old[1]) for new, old in zip(window.padding, declared.padding, strict=True)
        )
        extended = window._replace(padding=(vertical, horizontal))
        counts = np.stack(extended.slice_images(padded)).sum(axis=(0, 1))
        output = output.multiply_constant(prod(window.size) / counts)
    return _from_image(output, len(x.shape))


def read_reduced_axes(rank: int, attributes: Attributes, axes_operand: Any = None) -> Sequence[int]:
    """Return the axes of a reduction. They are an attribute in older opsets."""
    axes = list(attributes.get("axes", ()) if axes_operand is None else axes_operand)
    return axes if axes or attributes.get("noop_with_empty_axes") else range(rank)


def import_reduction(operator: str, x: AffineTensor, axes: Sequence[int], keeps_axes: bool) -> AffineTensor:
    """Apply one of `REDUCTIONS`, as a pooling of all of `axes`."""
    if operator == "ReduceMin":
        return -import_reduction("ReduceMax", -x, axes, keeps_axes)
    reduced, remaining = _partition_axes(x, axes)
    shape = [
        length if axis in remaining else 1
        for axis, length in enumerate(x.shape)
        if keeps_axes or axis in remaining
    ]
    count = prod(x.shape[axis] for axis in reduced)
    if count == 1:
        return x.reshape(*shape)
    if operator != "ReduceMax" and count == x.size:
        total = x.reshape(count).multiply_matrix(np.ones(count)).reshape(*shape)
        return total.multiply_constant(1 / count) if operator == "ReduceMean" else total
    op_type = MaxPool if operator == "ReduceMax" else AveragePool
    op = op_type(ImageShape(count, 1, x.size // count), Window((count, 1)))
    name = x.builder.add_op(op, x.transpose(*reduced, *remaining).materialize_node())
    result = AffineTensor.from_node(x.builder, name, tuple(shape))
    return result.multiply_constant(count) if operator == "ReduceSum" else result


def import_layer_norm(
    x: AffineTensor, attributes: Attributes, scale: FloatArray, offset: FloatArray | None = None
) -> AffineTensor:
    """Normalize `x` over its axes from `axis` on."""
    run_shape = x.shape[attributes.get("axis", -1) :]
    scale, offset = (
        np.broadcast_to(array, (1,) * (array.ndim - len(run_shape)) + run_shape).ravel()
        for array in (scale, np.zeros(()) if offset is None else offset)
    )
    op_type = partial(LayerNorm, epsilon=attributes["epsilon"])
    name = x.builder.add_op(op_type, x.materialize_node(), scale=scale, offset=offset)
    return AffineTensor.from_node(x.builder, name, x.shape)


def import_normalization(x: AffineTensor, axes: Sequence[int], epsilon: float) -> AffineTensor:
    """Normalize `x` over its `axes`, which need not be the last ones."""
    normalized, others = _partition_axes(x, axes)
    order = [*others, *normalized]
    result = import_layer_norm(x.transpose(*order), {"axis": len(others), "epsilon": epsilon}, np.ones(()))
    return result.transpose(*np.argsort(order))


def _partition_axes(x: AffineTensor, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return `axes` and the other axes of `x`, both non-negative and ascending."""
    selected = sorted(np.lib.array_utils.normalize_axis_tuple(tuple(axes), len(x.shape)))
    return selected, [axis for axis in range(len(x.shape)) if axis not in selected]


def _to_image(x: AffineTensor) -> AffineTensor:
    """Return `x` as `[height, width, channels]`. A sequence has a height of 1."""
    if len(x.shape) not in (3, 4) or x.shape[0] != 1:
        raise UnsupportedNodeError(f"expected one sequence or 2-D image in each row, got {list(x.shape)}")
    return x.reshape(x.shape[1], -1, x.shape[-1]).transpose(1, 2, 0)


def _from_image(image: AffineTensor, rank: int) -> AffineTensor:
    height, width, channels = image.shape
    return image.transpose(2, 0, 1).reshape(1, channels, *(height, width)[4 - rank :])


def _read_window(shape: ImageShape, kernel_shape: Sequence[int], attributes: Attributes) -> Window:
    rank = len(kernel_shape)
    size, strides, dilation = (
        (values[0] if rank == 2 else 1, values[-1]) if values else (1, 1)
        for values in (kernel_shape, attributes.get("strides"), attributes.get("dilations"))
    )
    pads = attributes.get("pads") or [0] * 2 * rank
    padding = [(0, 0), *zip(pads[:rank], pads[rank:], strict=True)][-2:]
    if (mode := attributes.get("auto_pad", b"NOTSET")).startswith(b"SAME"):
        for axis, length in enumerate(shape[:2]):
            last_start = (length - 1) // strides[axis] * strides[axis]
            total = max(0, last_start + (size[axis] - 1) * dilation[axis] + 1 - length)
            before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            padding[axis] = (before, total - before)
    return Window(size, strides, (padding[0], padding[1]), dilation)


def _validate_automatic_padding(shape: ImageShape, window: Window) -> None:
    """Reject the poolings under `auto_pad` for which onnxruntime departs from the ONNX standard.

    It ignores dilation when it pads, and it shifts windows that leave several elements of an axis unread.
    """
    for length, size, stride, _, dilation in zip(shape[:2], *window, strict=True):
        unread_count = (length - 1) % stride + 1 - size
        if unread_count > 1 or min(size, dilation) > 1:
            raise UnsupportedNodeError(
                "runtimes disagree on `auto_pad` with its strides or dilations, so it needs explicit `pads`"
            )


def _extend_to_ceiling(shape: ImageShape, window: Window) -> Window:
    """Add the padding for the last, partial window of `ceil_mode`, unless it would start in the padding."""
    padding = []
    for length, size, stride, (before, after), dilation in zip(shape[:2], *window, strict=True):
        slack = before + length + after - (size - 1) * dilation - 1
        extension = -slack % stride
        padding.append((before, after + extension * (slack + extension < before + length)))
    return window._replace(padding=(padding[0], padding[1]))


def _absorb_zero_padding(image: AffineTensor, window: Window) -> tuple[AffineTensor, Window]:
    """Move the border of zeros that a `Pad` operator added into the padding of `window`."""
    is_used = ((image.selection.indices >= 0) | is_nonzero(image.selection.terms)).any(axis=2)
    (top, bottom), (left, right) = borders = [
        (int(line.argmax()), int(line[::-1].argmax())) for line in (is_used.any(axis=1), is_used.any(axis=0))
    ]
    height, width = is_used.shape
    cropped = image.move_elements(lambda array: array[top : height - bottom, left : width - right])
    vertical, horizontal = map(tuple, np.add(window.padding, borders).tolist())
    return cropped, window._replace(padding=(vertical, horizontal))
