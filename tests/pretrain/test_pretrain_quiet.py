"""The filter on Megatron's output."""

import logging
import sys
import warnings

import pytest

from mindspeed_rope.pretrain.quiet import quiet


def test_only_known_noise_is_hidden(capsys):
    shown = [
        " iteration       20/     200 | lm loss: 4.4 |",
        "WARNING: could not find the metadata file",
        "ERROR: the disk is full",
        "upload failed, retrying",
        "CUDA out of memory",
        "ValueError: bad",
        "  indented words that nobody foresaw",
        "> could not reach the store",
    ]
    with quiet():
        print("> initializing torch distributed ...\n  error_injection_type ...... error")
        for line in shown:
            print(line[:5], end="")
            print(line[5:])
        print("anything at all", file=sys.stderr)

    out, err = capsys.readouterr()
    assert out.splitlines() == shown
    assert err == "anything at all\n"


def test_unforeseen_warnings_are_shown(caplog):
    logger = logging.getLogger("megatron.core.rerun_state_machine")
    with warnings.catch_warnings(record=True) as caught, quiet():
        warnings.simplefilter("always")  # As libraries do on import.
        warnings.warn("Transformer Engine and Apex are not installed.", stacklevel=1)
        warnings.warn("Disabling sequence parallelism", stacklevel=1)
        logger.warning("Result validation enabled")
        logger.warning("Unexpected result nan")

    assert [str(warning.message) for warning in caught] == ["Disabling sequence parallelism"]
    assert caplog.messages == ["Unexpected result nan"]


def test_an_unfinished_last_line_is_shown(capsys):
    with pytest.raises(SystemExit), quiet():
        print("no space left", end="")
        sys.exit(1)
    assert "no space left" in capsys.readouterr().out


def test_trouble_is_shown_even_where_its_line_begins_as_a_routine_one(capsys):
    lines = ["> building the tokenizer failed", "> compiling: Error 2", "  rank  3 has died"]
    with quiet():
        print(*lines, f"  {'x' * 50}  True", "  error_injection_rate ... 0", sep="\n")

    assert capsys.readouterr().out.splitlines() == lines
