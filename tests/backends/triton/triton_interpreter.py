"""Run the Triton kernels under the interpreter, in a process that also compiles kernels.

`TRITON_INTERPRET=1` decides for good, when Triton is imported, what every `@triton.jit` function
is, those of Inductor and Megatron included. Here they stay compilable, and are interpreted only
during our own launches.
"""

import dataclasses
import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from mindspeed_rope.backends.triton import launcher

_interpreted = functools.cache(interpreter.InterpretedFunction)
# These checks take half the time, and report nothing outside Triton's debug mode.
_OPTIONS = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


def _call(function, *args, **kwargs):
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    # Triton 3.6's own conversion of a loop's bound fails from NumPy 2.4 on.
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _run(function, *args, **kwargs):
    # A launch redirects `tl`, but not the `core` that library functions such as tl.sum call.
    core = interpreter._patch_lang(tl.sum.fn)
    try:
        with (
            mock.patch.object(JITFunction, "__call__", _call),
            mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
            mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
            np.errstate(all="ignore"),
        ):
            _interpreted(function.fn).run(*args, **kwargs)
    finally:
        core.restore()


@contextmanager
def interpreting():
    """In this block, `backend="triton"` takes CPU tensors."""
    launch = launcher.Launch.run_public

    def interpret(self, *tensors):
        with mock.patch.object(JITFunction, "run", _run):
            launch(self, *tensors)

    with (
        mock.patch.object(launcher.INTERPRETED, "value", True),
        mock.patch.object(launcher.Launch, "run_public", interpret),
    ):
        yield
