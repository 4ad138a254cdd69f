"""`mindspeed-rope pretrain`, in the pieces that scripts/pretrain_gpt.py also uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import mindspeed_rope
from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.megatron.releases import describe
from mindspeed_rope.pretrain.launch import launched
from mindspeed_rope.pretrain.quiet import quiet
from mindspeed_rope.pretrain.request import Request, read_request


def main(argv: list[str]) -> int:
    with prepared(argv) as train:
        mindspeed_rope.patch_all()
        train()
    return 0


@contextlib.contextmanager
def prepared(argv: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Check the input and set up this host, then give the function that trains.

    Raises ParametersInvalid for a bad flag or file; for a file, before the slow imports.
    """
    request = read_request(argv)
    with contextlib.ExitStack() as stack:
        if not request.help_megatron:
            if not request.verbose:
                stack.enter_context(quiet())
            stack.enter_context(launched(request.given))
        yield functools.partial(_train, request)


def _train(request: Request) -> None:
    try:
        from mindspeed_rope.pretrain import gpt
    except ImportError as error:
        raise ParametersInvalid(
            f"pretrain needs the trainer of megatron-core 0.21 (Python 3.12), and cannot drive "
            f"{describe()} ({error}). Use `mindspeed-rope run pretrain_gpt.py ...` with the "
            "script of that release's Megatron-LM checkout"
        ) from error
    if request.help_megatron:
        gpt.megatron_parser().print_help()
    else:
        gpt.pretrain_gpt(request)
