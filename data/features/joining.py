"""Puts the rows of several sources in one order, by their keys."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile

from shardtune.configs.errors import UserError, listed
from shardtune.data.features.arrays import Source

log = logging.getLogger(__name__)


def join(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Rows follow the first CSV that has keys, else the first folder. Sources without keys go by position."""
    joined = dict(sources)
    keyed = sorted((source for source in sources.values() if source.keys), key=lambda source: bool(source.files))
    lead = next(iter(keyed or sources.values()))
    for name, source in sources.items():
        if source.keys and source.keys is not lead.keys:
            order = _rows_for(lead, source)
            joined[name] = source if order == list(range(len(source))) else source.reordered(order)
        elif len(source) != len(lead):
            raise UserError(
                f"{lead.origin} has {len(lead):,} rows, but {source.origin} has {len(source):,}. "
                "Each needs one row for each sample."
            )
        elif lead.files and not source.keys:
            log.info("The rows of %s go with the files of %s in the order of their names.", source.origin, lead.origin)
    return joined


def _rows_for(lead: Source, other: Source) -> list[int]:
    """The row of `other` for each row of `lead`."""
    wanted, offered = ours, theirs = _unique_keys(lead), _unique_keys(other)
    if set(wanted) != set(offered):
        loose_wanted, loose_offered = _loosened(wanted), _loosened(offered)
        are_distinct = len(set(loose_wanted)) == len(wanted) and len(set(loose_offered)) == len(offered)
        if are_distinct and len(set(loose_wanted) & set(loose_offered)) > len(set(wanted) & set(offered)):
            wanted, offered = loose_wanted, loose_offered
    for has, keys, lacks, others in ((lead, wanted, other, set(offered)), (other, offered, lead, set(wanted))):
        if missing := [key for key, spelled in zip(has.keys or (), keys, strict=True) if spelled not in others]:
            raise UserError(
                f"{lacks.origin} has nothing for {len(missing):,} of the keys in {has.origin}: "
                f"{listed(missing, 5)}. Add those samples there, or remove them here."
            )
    row_of = {key: row for row, key in enumerate(offered)}
    order = [row_of[key] for key in wanted]
    if pair := next(((ours[at], theirs[row]) for at, row in enumerate(order) if ours[at] != theirs[row]), None):
        message = "The keys of %s and %s differ, and are matched by their numbers and words: %s is taken to be %s."
        log.warning(message, lead.origin, other.origin, *pair)
    return order


def _unique_keys(source: Source) -> list[str]:
    assert source.keys
    [(key, count)] = Counter(source.keys).most_common(1)
    if count > 1:
        raise UserError(f"{source.origin} has the key {key!r} {count} times. Keep one row for each sample.")
    return source.keys


def _loosened(keys: list[str]) -> list[str]:
    """The keys without their common start and end, or leading zeros: img_007.npy, mask_007 and 7 are one key."""
    words = [tuple(word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", key)) for key in keys]
    start, end = _common_start(words), _common_start([each[::-1] for each in words])
    return [" ".join(each[start : len(each) - end]) for each in words]


def _common_start(words: list[tuple[str, ...]]) -> int:
    """How many words they all start with. A number ends the count, since it may be what tells two sets apart."""
    pairs = zip(min(words), max(words), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1] and pair[0].isalpha(), pairs)))
