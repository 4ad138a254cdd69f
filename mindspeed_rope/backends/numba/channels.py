"""Every order and direction of the rotation, as constant lane lists for one kernel body."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..call import Rotation
from .formats import SPLIT

Lanes = tuple[int, ...]


class Terms(NamedTuple):
    """Output lane j is `x[own[j]]·cos[cos[j]] + x[partner[j]]·sin[sin[j]]·sign[j]`."""

    own: Lanes
    partner: Lanes
    cos: Lanes
    sin: Lanes
    sign: Lanes


def pairs(width: int, interleaved: bool) -> tuple[Lanes, Lanes]:
    """The first and the second channel of each pair."""
    channels = tuple(range(width))
    if interleaved:
        return channels[::2], channels[1::2]
    return channels[: width // 2], channels[width // 2 :]


def pairs_by_use(firsts: Lanes, seconds: Lanes, used: Lanes) -> tuple[Lanes, Lanes]:
    """The same pairs, in the order in which their first channels stand in `used`."""
    partner = dict(zip(firsts, seconds, strict=True))
    ordered = tuple(channel for channel in used if channel in partner)
    return ordered, tuple(partner[channel] for channel in ordered)


def inverse(lanes: Iterable[int]) -> Lanes:
    """The permutation that undoes `lanes`."""
    return tuple(place for place, _ in sorted(enumerate(lanes), key=lambda item: item[1]))


def terms(width: int, form: str, rotation: Rotation) -> Terms:
    """The terms for a rotary slice that is loaded and stored in the format `form`."""
    channels = tuple(range(width))
    evens_first = channels[::2] + channels[1::2]
    source = evens_first if rotation.mla_order else channels
    target = evens_first if rotation.restore_order else channels
    if rotation.adjoint:
        source, target = target, source
    lane = inverse(evens_first if form == SPLIT else channels)
    by_lane = {}
    for first, second in zip(*pairs(width, rotation.interleaved), strict=True):
        for k, other, sign in ((first, second, -1), (second, first, 1)):
            # The transpose takes the partner's entry of sin, with the partner's sign.
            sin = (other, -sign) if rotation.adjoint else (k, sign)
            by_lane[lane[target[k]]] = (lane[source[k]], lane[source[other]], k, *sin)
    return Terms(*zip(*(by_lane[j] for j in channels), strict=True))
