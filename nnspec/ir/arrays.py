"""Array primitives that NumPy and JAX spell differently.

Neither library is imported here: the spec's schema reads the activation table, and must load quickly.
"""

from typing import Any

type Array = Any
"""A NumPy or a JAX array."""

type Params = dict[str, Array]
"""Arrays by name, such as `hidden.0.weights` `[inputs, units]`, `outputs.y.bias` or `embeddings.review`."""

PAIRWISE_SUM_LENGTH = 8
"""NumPy adds fewer terms than this from left to right, whatever their memory order."""


def get_namespace(*arrays: Array) -> Any:
    """Return `jax.numpy` if any of `arrays` belongs to JAX, and otherwise `numpy`."""
    for array in arrays:
        if not is_numpy(namespace := array.__array_namespace__()):
            break
    return namespace


def is_numpy(namespace: Any) -> bool:
    return bool(namespace.__name__ == "numpy")


def expand_batch_dims(features: Array, batch: Array) -> Array:
    """Reshape `features` `[width]` to the rank of `batch` `[..., width]`, so that no rank is promoted."""
    return features[(None,) * (batch.ndim - features.ndim)]


def prepare_row_reduction(x: Array) -> Array:
    """Return `x` in the memory order in which NumPy reduces its last axis fastest, with equal results."""
    is_narrow = is_numpy(xp := get_namespace(x)) and x.shape[-1] < PAIRWISE_SUM_LENGTH
    return xp.asfortranarray(x) if is_narrow else x


def multiply_matrix(x: Array, matrix: Array, precision: str = "highest") -> Array:
    """Return `x @ matrix`, `[..., columns]`, by default with full-precision products on every device."""
    xp = get_namespace(x, matrix)
    if matrix.ndim > 2:  # Each row has its own matrix.
        if is_numpy(xp) and len(matrix) > 1:  # In column-major order, NumPy vectorizes across the rows.
            return xp.einsum("...i,...ij->...j", xp.asfortranarray(x), matrix)
        return xp.vecmat(x, matrix)
    if is_numpy(xp):  # One large product is faster than a batch of small ones.
        return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[1])
    # By default, accelerators round float32 operands to fewer bits, which would change verdicts.
    return xp.matmul(x, matrix, precision=precision)


def compute_sigmoid(x: Array) -> Array:
    """Return the logistic function of `x`, with a finite gradient at both extremes."""
    if is_numpy(xp := get_namespace(x)):
        with xp.errstate(over="ignore"):  # This is XLA's formula, so both round alike.
            return 1 / (1 + xp.exp(-x))
    from jax.nn import sigmoid

    return sigmoid(x)


def compute_erfc(x: Array) -> Array:
    """Return the complementary error function of `x`."""
    if is_numpy(get_namespace(x)):
        from scipy.special import erfc
    else:
        from jax.lax import erfc
    return erfc(x)
