"""The slow imports, done once by the process from which each CPU case is forked."""

import importlib
import logging
import warnings

from ..megatron import patch_all, unpatch_all
from ..runtime import backends

warnings.simplefilter("ignore")
importlib.import_module("torch._inductor.compile_fx")
backends.load("numba")
patch_all()
unpatch_all()
logging.getLogger("mindspeed_rope").setLevel(logging.WARNING)  # Megatron lowers the root's level.
