"""Reading the training data while JAX is imported."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

from nnspec.data.splits import DataSources
from nnspec.data.streaming import get_streaming_path
from nnspec.errors import NnspecError


@contextmanager
def prefetch_training_data(sources: DataSources, resume: bool) -> Iterator[None]:
    """Load the training table on another thread, unless it is streamed, and wait for it on exit."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            lambda: get_streaming_path(sources) or sources.load_table("train", sources.spec.training.seed)
        )
        yield
        # A checkpoint of format 1 is resumed with that format's parsing, which may accept the data.
        with suppress(NnspecError) if resume else nullcontext():
            future.result()
