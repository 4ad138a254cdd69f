"""A stand-in for MindSpeed 26.1: its module names, its flag, and its way of patching."""

import importlib
import sys

changes = []
"""Each (owner, name, earlier value), so that a test can undo them."""


def patch(module, path, new):
    """Replace a function and its aliases outright, or wrap it if `new` is named "...wrapper"."""
    owner = importlib.import_module(module)
    *classes, name = path.split(".")
    for cls in classes:
        owner = getattr(owner, cls)
    old = getattr(owner, name)
    if new.__name__.endswith("wrapper"):
        new = new(old)
    loaded = [m for key, m in list(sys.modules.items()) if key.startswith("megatron")]
    for holder in (owner, *loaded):
        if vars(holder).get(name) is old:
            changes.append((holder, name, old))
            setattr(holder, name, new)


def install(declare, rotation):
    """What importing either adaptor does."""
    from mindspeed import args_utils
    from mindspeed.core.fusions import fused_rope

    def parse_wrapper(parse_args):
        def provider(parser):
            group = parser.add_argument_group("ascend")
            group.add_argument("--use-fused-rotary-pos-emb", action="store_true")
            declare(group)
            return parser

        def parse():
            args_utils.parsed = parse_args(provider)
            return args_utils.parsed

        return parse

    rope_utils = "megatron.core.models.common.embeddings.rope_utils"
    patch("megatron.training.arguments", "parse_args", parse_wrapper)
    patch(rope_utils, "_apply_rotary_pos_emb_bshd", rotation)
    patch(rope_utils, "apply_rotary_pos_emb", fused_rope.apply_rotary_pos_emb)
