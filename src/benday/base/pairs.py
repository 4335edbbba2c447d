"""Which texts of a batch must not count as an anchor's negatives. A text is given by its number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pair_codes(firsts: NDArray[Any], seconds: NDArray[Any]) -> NDArray[Any]:
    """Return one number for each pair of texts, which is the same in either order."""
    return np.asarray(np.minimum(firsts, seconds).astype(np.int64) << 32 | np.maximum(firsts, seconds))


def false_negatives(members: NDArray[Any], positive_pairs: NDArray[Any]) -> NDArray[Any]:
    """Return [anchors, candidates]: which are the anchor itself, or are paired with it, or only fill a row.

    A row of `members` has an anchor, its positive, and its negatives. One with few of those repeats its last text. The
    candidates are all positives, then all first negatives, and so on. `positive_pairs` are sorted `pair_codes`.
    """
    anchors, candidates = members[:, :1], members[:, 1:].T.ravel()
    codes = pair_codes(anchors, candidates)
    nearest = np.take(positive_pairs, np.searchsorted(positive_pairs, codes), mode="clip")
    is_false = (nearest == codes) | (anchors == candidates)
    is_false[:, len(members) :] |= (members[:, 2:] == members[:, 1:-1]).T.ravel()
    np.fill_diagonal(is_false, False)  # a row's own positive is its target
    return np.asarray(is_false)
