"""What the user asked of `pretrain`, checked as far as is possible without importing Megatron."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mindspeed_rope.errors import ParametersInvalid
from mindspeed_rope.pretrain.preset import Setting, read_preset
from mindspeed_rope.pretrain.text import Corpus

_SOURCES = (
    "text mock-data data-path data-args-path per-split-data-args-path "
    "train-data-path,valid-data-path,test-data-path"
)

# Each line lists alternatives that Megatron refuses together, or of which it ignores one. Giving a
# flag of one alternative sets aside what a preset or the defaults say about the others.
_ALTERNATIVES = [
    [set(alternative.split(",")) for alternative in line.split()]
    for line in (
        _SOURCES,
        "split train-data-path,valid-data-path,test-data-path,per-split-data-args-path",
        "bf16 fp16",
        "swiglu squared-relu quick-geglu",
        "train-iters train-samples train-full-dataset",
        "train-iters,lr-decay-iters,lr-warmup-iters "
        "train-samples,lr-decay-samples,lr-warmup-samples",
        "lr-warmup-fraction lr-warmup-iters lr-warmup-samples",
        "global-batch-size step-batch-size-schedule",
        "num-layers encoder-num-layers",
        "seq-length encoder-seq-length",
        "group-query-attention,num-query-groups multi-latent-attention",
        "use-fused-rotary-pos-emb,use-fused-mla-rope no-rope-fusion",
        "use-checkpoint-args num-layers,hidden-size,ffn-hidden-size,num-attention-heads,seq-length",
    )
]


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line. Megatron's usage message alone is about a thousand."""

    def error(self, message: str) -> NoReturn:
        raise ParametersInvalid(message)


@dataclass(frozen=True)
class Request:
    typed: list[str]
    """The command line, less our own options."""
    preset: dict[str, Setting]
    """The preset, less what the command line sets aside."""
    corpus: Corpus | None
    """The text to train on, or None when one of Megatron's data flags was given."""
    verbose: bool
    help_megatron: bool

    @property
    def given(self) -> set[str]:
        """The names of the flags that were typed or come from the preset."""
        return _given(self.typed, self.preset)


def read_request(argv: Sequence[str]) -> Request:
    """Read the command line, and the preset and text files that it names."""
    own, typed = _parser().parse_known_args([_with_home(word) for word in argv])
    preset = remaining(read_preset(own.preset) if own.preset else {}, flag_names(argv))
    listed, keyed = preset.pop("text", None), preset.pop("json-key", None)
    files = own.text or [Path(value) for value in (listed.values if listed else [])]
    if keyed and len(keyed.values) > 1:
        raise ParametersInvalid(f"{keyed.origin}: json-key takes one key")
    if own.json_key and not files:
        raise ParametersInvalid("--json-key needs --text")
    key = own.json_key or (keyed.values[0] if keyed else Corpus.json_key)

    given = _given(typed, preset) | ({"text"} if files else set())
    sources = [min(given & source) for source in _ALTERNATIVES[0] if given & source]
    if len(sources) > 1:
        raise ParametersInvalid(f"give one source of data, not --{' and --'.join(sources)}")
    _check_datasets(typed, preset)
    corpus = Corpus(files, key) if files or not sources else None
    if corpus:
        corpus.check()
    return Request(typed, preset, corpus, own.verbose, own.help_megatron)


def _with_home(word: str) -> str:
    """A shell expands the tilde in `--save ~/x`, and not in `--save=~/x`."""
    flag, equals, value = word.partition("=")
    return flag + equals + os.path.expanduser(value) if flag.startswith("--") else word


def flag_names(argv: Iterable[str]) -> set[str]:
    """The long options in `argv`, without dashes or an attached value."""
    return {word[2:].partition("=")[0] for word in argv if word.startswith("--")}


def remaining(settings: Mapping[str, Setting], stronger: set[str]) -> dict[str, Setting]:
    """`settings` without those that the flags named in `stronger` repeat or rule out."""
    beaten = set(stronger)
    for alternatives in _ALTERNATIVES:
        chosen = [alternative for alternative in alternatives if alternative & stronger]
        if chosen:
            beaten.update(*(other for other in alternatives if other not in chosen))
    return {name: setting for name, setting in settings.items() if name not in beaten}


def _given(typed: list[str], preset: Mapping[str, Setting]) -> set[str]:
    return flag_names(typed) | {name for name in preset if preset[name].truth is not False}


def _check_datasets(typed: list[str], preset: Mapping[str, Setting]) -> None:
    parser = Parser(add_help=False, allow_abbrev=False)
    for name in "data-path", "train-data-path", "valid-data-path", "test-data-path":
        default = preset[name].values if name in preset else []
        parser.add_argument(f"--{name}", dest=name, nargs="+", default=default)
    for name, words in vars(parser.parse_known_args(typed)[0]).items():
        # Numbers are blend weights, and object stores are Megatron's to reach.
        prefixes = [word for word in words if not _is_number(word) and "://" not in word]
        for file in (Path(prefix + suffix) for prefix in prefixes for suffix in (".idx", ".bin")):
            if not file.is_file():
                raise ParametersInvalid(
                    f"--{name}: there is no {file}. It takes a Megatron dataset's path without "
                    ".bin or .idx; for plain text use --text"
                )


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _parser() -> Parser:
    parser = Parser(
        prog="mindspeed-rope pretrain",
        usage="%(prog)s [--preset FILE] [--text FILE ...] [--verbose] [MEGATRON FLAGS ...]",
        description="Train a GPT with Megatron's trainer and fused RoPE. With no arguments: a "
        "small model, on Python's language reference.",
        epilog="Every other flag goes to Megatron, such as --train-iters, --data-path, --save, "
        "--load and --rope-backend. A typed flag beats the preset, which beats the defaults.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--preset", type=Path, metavar="FILE", help="a YAML file of Megatron flags")
    add("--text", type=Path, metavar="FILE", nargs="+", action="extend", help="UTF-8 text or JSONL")
    add("--json-key", metavar="KEY", help="where a JSONL record has its text (default: text)")
    add("--verbose", action="store_true", help="show all of Megatron's output")
    add("--help-megatron", action="store_true", help="list Megatron's flags and ours, and exit")
    return parser
