"""Turn plain text into one of Megatron's indexed datasets."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mindspeed_rope.errors import ParametersInvalid

# Every byte, and the end of a document.
BYTE_VOCABULARY = 257


def read_documents(paths: Sequence[Path]) -> list[str]:
    """The paragraphs of the UTF-8 files, or of Python's language reference if there are none."""
    if not paths:
        from pydoc_data.topics import topics

        return _paragraphs("\n\n".join(topics.values()))
    return [document for path in paths for document in _read(path)]


def _read(path: Path) -> list[str]:
    try:
        documents = _paragraphs(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ParametersInvalid(f"cannot read --text {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ParametersInvalid(
            f"--text {path} is not UTF-8 ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from error
    if not documents:
        raise ParametersInvalid(f"--text {path} holds no text")
    return documents


def _paragraphs(text: str) -> list[str]:
    lines = "\n".join(line.rstrip() for line in text.split("\n"))
    return [paragraph for paragraph in re.split(r"\n{2,}", lines.strip("\n")) if paragraph]


def write_dataset(documents: Sequence[str], prefix: str, args: Any, tokenizer: Any) -> None:
    """Write `prefix`.bin and .idx: bytes under NullTokenizer, otherwise the tokenizer's ids."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    encode: Callable[[str], Sequence[int]] = tokenizer.tokenize
    if args.tokenizer_type == "NullTokenizer":
        encode = str.encode
        if tokenizer.vocab_size < BYTE_VOCABULARY:
            raise ParametersInvalid(
                f"text is read as bytes, which needs --vocab-size {BYTE_VOCABULARY} or more, "
                f"got {tokenizer.vocab_size}"
            )
    builder = IndexedDatasetBuilder(f"{prefix}.bin", DType.optimal_dtype(tokenizer.vocab_size))
    for document in documents:
        tokens = [*encode(document), tokenizer.eod]
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{prefix}.idx")


def check_split(count: int, split: str, bounds: Sequence[tuple[float, float] | None]) -> None:
    """Refuse a split that leaves a part with no document, on which Megatron would loop forever."""
    for part, bound in zip(("training", "validation", "test"), bounds, strict=True):
        if bound and round(bound[0] * count) == round(bound[1] * count):
            raise ParametersInvalid(
                f"--split {split} leaves none of the text's {count} paragraphs for {part}; "
                "give more text, with blank lines between paragraphs, or another --split"
            )
