"""`mindspeed-rope run SCRIPT ARGS...`: patch Megatron, then run an unmodified script."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

import mindspeed_rope
from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.pretrain.launch import launched
from mindspeed_rope.pretrain.request import Parser, flag_names


def main(argv: list[str]) -> int:
    """Run the script as `python SCRIPT ARGS...` would. Its exceptions and exit pass through."""
    parser = Parser(
        prog="mindspeed-rope run",
        description="Run a Megatron script, unmodified, with fused RoPE.",
    )
    parser.add_argument("script", metavar="SCRIPT", help="such as Megatron-LM's pretrain_gpt.py")
    parser.add_argument(
        "rest", metavar="ARGS", nargs=argparse.REMAINDER, default=[], help="passed to the script"
    )
    script = Path(parser.parse_args(argv[:1]).script)
    if not script.is_file():
        raise ParametersInvalid(f"there is no script {script}")

    sys.argv = list(argv)
    # Before Megatron is imported, so that a checkout's script gets that checkout's Megatron.
    sys.path.insert(0, str(script.resolve().parent))
    with launched(flag_names(argv)):
        mindspeed_rope.patch_all()
        runpy.run_path(argv[0], run_name="__main__")
    return 0
