"""Stream text and JSONL files into one of Megatron's indexed datasets."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mindspeed_rope.errors import ParametersInvalid

# Every byte, and the end of a document.
BYTE_VOCABULARY = 257
# A longer paragraph ends with its line, so that a text without blank lines is streamed too.
MAX_PARAGRAPH = 2**20
# Less than this many bytes are encoded before anyone waits.
_PROGRESS_FROM = 2**22
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

Progress = Callable[[int], object]


@dataclass(frozen=True)
class Corpus:
    """The text to train on. With no files, it is Python's language reference."""

    files: Sequence[Path] = ()
    json_key: str = "text"

    def check(self) -> None:
        """Raise for a file that is missing or starts badly. A pipe can be read only once."""
        for path in self.files:
            if not os.path.exists(path) or path.is_file() or path.is_dir():
                next(_documents(path, self.json_key, lambda size: None))

    def documents(self) -> Iterator[str]:
        """Each record or paragraph in turn. A large corpus shows its progress on standard error."""
        if not self.files:
            from pydoc_data.topics import topics

            yield from _paragraphs("\n\n".join(topics.values()).split("\n"))
            return
        sized = all(path.is_file() for path in self.files)
        total = sum(path.stat().st_size for path in self.files) if sized else None
        short = total is not None and total < _PROGRESS_FROM
        with tqdm(
            desc="mindspeed-rope: encoding --text",
            total=total,
            unit="B",
            unit_scale=True,
            mininterval=1,
            disable=short or os.environ.get("LOCAL_RANK", "0") != "0",
        ) as bar:
            for path in self.files:
                yield from _documents(path, self.json_key, bar.update)


def _documents(path: Path, key: str, progress: Progress) -> Iterator[str]:
    lines = _lines(path, progress)
    start = next(((number, line) for number, line in lines if line.strip()), None)
    documents: Iterator[str] = iter(())
    if start:
        lines = chain([start], lines)
        if path.suffix.lower() in _JSON_SUFFIXES or _is_record(start[1]):
            documents = _records(lines, path, key)
        else:
            documents = _paragraphs(line for _, line in lines)
    first = next(documents, None)
    if first is None:
        raise ParametersInvalid(f"--text {path} holds no text")
    yield first
    yield from documents


def _lines(path: Path, progress: Progress) -> Iterator[tuple[int, str]]:
    try:
        # A byte that is not UTF-8 becomes a surrogate, which fails to encode on its own line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(file, 1):
                progress(len(line.encode()))
                if "\0" in line:
                    raise _bad(path, number, "a zero byte, as UTF-16 has; save it as UTF-8")
                yield number, line
    except OSError as error:
        raise ParametersInvalid(f"cannot read --text {path}: {error.strerror}") from error
    except UnicodeEncodeError:
        raise _bad(path, number, "not UTF-8; save it as UTF-8") from None


def _bad(path: Path, line: int, cause: str) -> ParametersInvalid:
    return ParametersInvalid(f"--text {path}, line {line}: {cause}")


def _is_record(line: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _records(lines: Iterable[tuple[int, str]], path: Path, key: str) -> Iterator[str]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise _bad(path, number, f"not JSONL, one JSON object a line ({cause})") from None
        if not isinstance(record, dict):
            raise _bad(path, number, "not JSONL, one JSON object a line")
        if key not in record:
            cause = f"no {key!r} among the keys {list(record)[:10]}; --json-key chooses another"
            raise _bad(path, number, cause)
        text = record[key]
        if not isinstance(text, str):
            raise _bad(path, number, f"{key!r} must be a string, got {json.dumps(text)[:40]}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _bad(path, number, f"{key!r} holds half of a surrogate pair") from None
        if text:
            yield text


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for line in chain(map(str.rstrip, lines), [""]):
        if line:
            held.append(line)
            length += len(line) + 1
        if held and (not line or length > MAX_PARAGRAPH):
            yield "\n".join(held)
            held, length = [], 0


def write_dataset(corpus: Corpus, prefix: str, tokenizer: Any, as_bytes: bool) -> int:
    """Write `prefix`.bin and .idx, of bytes or the tokenizer's ids, and count the documents."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    if as_bytes and tokenizer.vocab_size < BYTE_VOCABULARY:
        raise ParametersInvalid(
            f"text is read as bytes, which needs --vocab-size {BYTE_VOCABULARY} or more, "
            f"got {tokenizer.vocab_size}"
        )
    dtype = DType.optimal_dtype(tokenizer.vocab_size)
    try:
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
        for text in corpus.documents():
            ids = np.frombuffer(text.encode(), np.uint8) if as_bytes else tokenizer.tokenize(text)
            tokens = np.empty(len(ids) + 1, dtype)
            tokens[:-1], tokens[-1] = ids, tokenizer.eod
            builder.add_document(tokens, [len(tokens)])
        builder.finalize(f"{prefix}.idx")
    except OSError as error:
        raise ParametersInvalid(
            f"cannot write the encoded text to {prefix}.bin: {error.strerror}; "
            "TMPDIR chooses another folder"
        ) from error
    return len(builder.sequence_lengths)


def check_split(count: int, split: str, bounds: Sequence[tuple[float, float] | None]) -> None:
    """Refuse a split that leaves a part with no document, on which Megatron would loop forever."""
    for part, bound in zip(("training", "validation", "test"), bounds, strict=True):
        if bound and round(bound[0] * count) == round(bound[1] * count):
            raise ParametersInvalid(
                f"--split {split} leaves none of the text's {count} documents for {part}; "
                "give more records, or paragraphs between blank lines, or another --split"
            )
