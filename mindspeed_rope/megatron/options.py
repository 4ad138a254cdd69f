"""What the user asked for, through `patch_all` keywords and command-line flags."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..errors import ParametersInvalid
from ..runtime.settings import BACKENDS, ROUNDINGS, check_choice, configure

logger = logging.getLogger("mindspeed_rope")

SCOPES = ("layer", "rotation")


def _option(default: Any, help: str, *, dest: str | None = None, **parser: Any) -> Any:
    return field(default=default, metadata={"dest": dest, "parser": {"help": help, **parser}})


@dataclass(frozen=True)
class Options:
    """Each field is a keyword of `patch_all` and a flag of Megatron's parser."""

    use_fused_rotary_pos_emb: bool = _option(
        False, "Fuse RoPE, whatever apply_rope_fusion says.", action="store_true"
    )
    backend: str = _option("auto", "Kernels for RoPE.", dest="rope_backend", choices=BACKENDS)
    rounding: str = _option(
        "once",
        "once: compute in fp32 and round the result. eager: give unfused Megatron's exact bits.",
        dest="rope_rounding",
        choices=ROUNDINGS,
    )
    scope: str = _option(
        "layer",
        "layer: fuse all between a layer's projections and its attention. rotation: RoPE alone.",
        dest="rope_fusion_scope",
        choices=SCOPES,
    )
    use_fused_mla_rope: bool = _option(
        False, "Fuse MLA's RoPE with its splits and concatenations.", action="store_true"
    )
    rope_scaling_type: str | None = _option(
        None,
        "yarn: stretch RoPE with YaRN. llama3: --use-rope-scaling. none: drop a checkpoint's YaRN.",
        choices=("yarn", "llama3", "none", "longrope", "plm"),  # The last two get a better error.
        metavar="{yarn,llama3,none}",
    )
    yarn_scaling_factor: float = _option(1.0, "YaRN: new over original length.", type=float)
    rope_scaling_beta_fast: float = _option(
        32, "YaRN: pairs with more turns in the original length are kept.", type=float
    )
    rope_scaling_beta_slow: float = _option(
        1, "YaRN: pairs with fewer turns are fully stretched.", type=float
    )
    rope_scaling_mscale: float = _option(1.0, "YaRN: weight in the tables' scale.", type=float)
    rope_scaling_mscale_all_dim: float = _option(
        0.0, "YaRN: weight in the divisor of that scale, and in MLA's softmax scale.", type=float
    )
    rope_scaling_original_max_position_embeddings: int | None = _option(
        None, "YaRN: the length that the model was first trained at.", type=int
    )

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("scope", self.scope, SCOPES)
        if self.rope_scaling_type is None:
            for name in _YARN_NUMBERS:
                if getattr(self, name) != getattr(Options, name):
                    raise ParametersInvalid(f"{flag(name)} needs --rope-scaling-type yarn")
            return
        check_choice("rope_scaling_type", self.rope_scaling_type, ("yarn",))
        for name, least in _YARN_NUMBERS.items():
            value = getattr(self, name)
            if not (isinstance(value, int | float) and least <= value < math.inf):
                raise ParametersInvalid(
                    f"{flag(name)} is {value!r}; YaRN needs a number of at least {least}"
                )
        if self.rope_scaling_beta_fast < self.rope_scaling_beta_slow:
            raise ParametersInvalid(
                f"--rope-scaling-beta-fast is {self.rope_scaling_beta_fast}; it must be at least "
                f"--rope-scaling-beta-slow, {self.rope_scaling_beta_slow}"
            )


_YARN_NUMBERS = {
    "yarn_scaling_factor": 1,
    "rope_scaling_beta_fast": 1e-6,
    "rope_scaling_beta_slow": 1e-6,
    "rope_scaling_mscale": 0,
    "rope_scaling_mscale_all_dim": 0,
    "rope_scaling_original_max_position_embeddings": 1,
}
YARN_OPTIONS = ("rope_scaling_type", *_YARN_NUMBERS)

DESTS = {f.name: f.metadata["dest"] or f.name for f in dataclasses.fields(Options)}
"""Each option's name among Megatron's parsed arguments."""


def flag(name: str) -> str:
    return "--" + DESTS.get(name, name).replace("_", "-")


def say(line: str) -> None:
    """Tell the user something about this job's flags: once, and on the first rank."""
    if line not in state.said and os.environ.get("RANK", "0") == "0":
        state.said.add(line)
        logger.warning("mindspeed-rope: %s", line)


class _State:
    """The options in force: the keywords, overlaid with the flags that were typed or differ."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.keywords = self.options = Options()
        self._flags: dict[str, Any] = {}
        self.typed: dict[str, Any] = {}
        """The RoPE flags on the command line that this model should read, by argument name."""
        self.checkpoint_yarn: tuple[Any, ...] | None = None
        """The YaRN of the checkpoint that the flags were compared with."""
        self.said: set[str] = set()
        self.launched_with: dict[str, Any] = {}
        """The flags of `run`, or a worker's. They were typed, so they beat later keywords."""

    def set_keywords(self, keywords: Options, named: Collection[str] = ()) -> None:
        keywords = dataclasses.replace(keywords, **self.launched_with)
        self._adopt(dataclasses.replace(keywords, **self._flags), {*named, *self.launched_with})
        self.keywords = keywords

    def set_flags(self, parsed: Options, typed: dict[str, Any]) -> None:
        named = {name for name, dest in DESTS.items() if dest in typed}
        if "rope_scaling_type" in named and not parsed.rope_scaling_type:
            named.update(YARN_OPTIONS)
        self._flags = {
            name: value
            for name, value in vars(parsed).items()
            if name in named or value != getattr(self.keywords, name)
        }
        self.typed = typed
        self._adopt(parsed, named)

    def _adopt(self, options: Options, named: Collection[str] = ()) -> None:
        """A setting that is neither `named` nor changed stays as `configure` last put it."""
        for name in ("backend", "rounding"):
            if name in named or getattr(options, name) != getattr(self.options, name):
                configure(**{name: getattr(options, name)})
        self.options = options

    def clear(self) -> None:
        self._reset()
        configure(backend=Options.backend, rounding=Options.rounding)


state = _State()
