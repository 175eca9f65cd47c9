"""A user's source of batches: what a batch may be, and loaders that cannot be used."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from jaxnll.families.arrays import Data

type Batch = Mapping[str, Data] | Iterable[Data]
type Batches = Iterable[Batch] | Callable[[], Iterable[Batch]]

BATCH_KEYS = ("x", "y", "weights", "offset", "known")
# A source counts as infinite once it has given the same rows in this many epochs.
MAX_EPOCH_COUNT = 8
MIN_EPOCH_ROWS, MAX_TRACKED_ROWS = 10, 2**24


def unpack_batch(batch: Batch, extra_keys: tuple[str, ...] = ()) -> dict[str, Data]:
    """A batch's arrays by name. A dict may also have `extra_keys`."""
    named = (
        dict(batch) if isinstance(batch, Mapping) else dict(zip(BATCH_KEYS, batch, strict=False))
    )
    if not {"x", "y"} <= named.keys() <= {*BATCH_KEYS, *extra_keys}:
        raise ValueError(
            "A batch must be (x, y), or a dict of x, y and optionally "
            f"{', '.join((*extra_keys, 'weights', 'offset'))} and known. "
            f"This one has {list(named)}."
        )
    return named


def iterate_epoch(batches: Batches, extra_keys: tuple[str, ...] = ()) -> Iterator[dict[str, Data]]:
    epoch = batches() if callable(batches) else batches
    return (unpack_batch(batch, extra_keys) for batch in epoch)


def check_loader(batches: Batches) -> None:
    if isinstance(batches, Iterator):
        raise TypeError(
            "The source of batches can be read only once. Pass the generator function itself, "
            "without calling it, or a loader that can be iterated again."
        )
    if getattr(batches, "num_workers", 0) and hasattr(batches, "multiprocessing_context"):
        context = batches.multiprocessing_context or multiprocessing
        default = multiprocessing.get_all_start_methods()[0]
        if (context.get_start_method(allow_none=True) or default) == "fork":
            raise ValueError(
                "The loader's workers would fork this process, which can deadlock JAX. Build it "
                'with multiprocessing_context="spawn" and persistent_workers=True, or with '
                "num_workers=0."
            )


class RepetitionDetector:
    """Detects a source that restarts by itself, in any order, from the hashes of its rows."""

    def __init__(self) -> None:
        self.hashes: list[np.ndarray] = []
        self.row_count = self.checked_count = 0

    def check_batch(self, hashes: np.ndarray) -> None:
        if self.row_count < MAX_TRACKED_ROWS:
            self.hashes.append(hashes)
            self.row_count += len(hashes)
        if self.row_count > 1.25 * self.checked_count:
            self.hashes, self.checked_count = [np.concatenate(self.hashes)], self.row_count
            if length := _find_epoch_length(self.hashes[0]):
                raise ValueError(
                    f"The source gives the same {length:,} rows again and again. It must end after "
                    "one pass, since `fit` repeats it: with Grain, pass num_epochs=1."
                )


def _find_epoch_length(hashes: np.ndarray) -> int:
    """The length of the equal epochs that the rows begin with, or 0."""
    sums = np.cumsum(hashes)
    lengths = np.arange(MIN_EPOCH_ROWS, len(hashes) // MAX_EPOCH_COUNT + 1)
    for count in range(2, MAX_EPOCH_COUNT + 1):
        lengths = lengths[sums[count * lengths - 1] == np.uint64(count) * sums[lengths - 1]]
    # Sorted data of few distinct rows also starts with repeats.
    is_varied = len(lengths) and len(np.unique(hashes[: lengths[0]])) >= MIN_EPOCH_ROWS
    return int(lengths[0]) if is_varied else 0
