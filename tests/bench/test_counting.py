"""Launches and bytes, against sums worked out from the shapes."""

from collections import Counter

import pytest

from mindspeed_rope import cli
from mindspeed_rope.bench import counting
from mindspeed_rope.bench.regions import Mla, Qkv

TOKENS = 512


def total(launches):
    return sum(launch.nbytes for launch in launches)


@pytest.mark.parametrize("sequences", [0, 3])
def test_the_qk_norm_region_moves_under_half_of_stocks_bytes(sequences):
    counts, cloned = counting.count(Qkv(TOKENS, 1, 8, 4, norm=True, sequences=sequences))
    k = v = TOKENS * 8 * 128 * 2
    q = 4 * k
    assert cloned == 4 * (q + k + v)
    # One launch each way, and a small one that sums the weights' gradients.
    assert len(counts["ours"]) == 3
    assert total(counts["ours"]) == pytest.approx(5 * (q + k + v), rel=0.05)
    # Copies of q, k and v; the norms, 2 + 3 passes; RoPE, 2 + 2; and the gradients' concatenation.
    assert len(counts["stock with TE"]) == 3 + 2 * 3 + 2 * 2 + 1
    assert total(counts["stock with TE"]) == pytest.approx(4 * (q + k + v) + 9 * (q + k), rel=0.03)


def test_megatrons_mla_kernels_pass_over_the_querys_plain_channels():
    counts, cloned = counting.count(Mla(64, 1, 128))
    names = {name: Counter(launch.name for launch in found) for name, found in counts.items()}
    assert [found.total() for found in names.values()] == [4, 12, 6]
    assert total(counts["ours"]) == pytest.approx(cloned, rel=0.02)
    plain = 64 * 128 * 128 * 2
    assert total(counts["stock with TE"]) == pytest.approx(cloned - 4 * plain, rel=0.02)


def test_the_command_prints_a_row_for_each_contender(monkeypatch, capsys):
    monkeypatch.setattr(counting, "SHAPES", {"small": Qkv(16, 1, 2, 2, norm=True)})
    assert cli.main(["bench", "--count"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "small" in line]
    found = [(row[2].strip(), int(row[3])) for row in rows]
    assert found == [("ours", 3), ("scope=rotation", 14), ("stock with TE", 14)]
