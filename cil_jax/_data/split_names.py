"""What people call their splits."""

import re

from cil_jax._data.catalog import DEV, TEST, TRAIN

SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), DEV),
    **dict.fromkeys(("test", "testing"), TEST),
}


def split_named_in(path: str) -> int | None:
    """The split of `train.csv`, `labels_val.csv` or `test_images/1.png`."""
    named = {SPLITS[word] for word in re.findall("[a-z]+", path.lower()) if word in SPLITS}
    return named.pop() if len(named) == 1 else None
