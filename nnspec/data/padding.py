"""Round array sizes up to a few buckets, because each new shape costs an XLA compilation."""

MIN_PADDED_SIZE = 16
MAX_POWER_OF_TWO_SIZE = 1024


def get_padded_size(size: int) -> int:
    """Round `size` up to a power of two or, above `MAX_POWER_OF_TWO_SIZE`, to a multiple of its eighth."""
    power = max(MIN_PADDED_SIZE, 1 << (size - 1).bit_length())
    step = power if power <= MAX_POWER_OF_TWO_SIZE else power // 8
    return max(1, -(-size // step)) * step
