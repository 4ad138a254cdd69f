"""Text and JSONL files, up to the documents and the dataset that Megatron gets."""

import codecs
import json
import os
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_rope import ParametersInvalid
from mindspeed_rope.pretrain.request import read_request
from mindspeed_rope.pretrain.text import MAX_PARAGRAPH, Corpus, write_dataset

DOCUMENTS = ["Première ligne\n  旋转位置编码", "नमस्ते"]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
JSONL = "".join(json.dumps({"id": 7, "text": text}) + "\n" for text in DOCUMENTS)
BYTES = SimpleNamespace(vocab_size=257, eod=256)


@pytest.fixture
def read(tmp_path):
    def read(saved, name="mine.txt", *flags):
        path = tmp_path / name
        path.write_bytes(saved.encode() if isinstance(saved, str) else saved)
        return list(read_request(["--text", str(path), *flags]).corpus.documents())

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", TEXT), ("a.jsonl", JSONL), ("A.JSON", JSONL), ("part-00000", JSONL)],
    ids=["text", "jsonl", "json", "no suffix"],
)
def test_files_as_people_save_them(read, capsys, name, text):
    for saved in (
        text,
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        codecs.BOM_UTF8.decode() + text,
        "\n\n" + text.replace("\n\n", " \n\t\n\n\n").replace("}\n", "} \n\n") + "\n\n",
        text.rstrip(),
    ):
        assert read(saved, name) == DOCUMENTS
    assert capsys.readouterr().err == ""


@given(st.lists(st.text(min_size=1), min_size=1), st.booleans())
def test_a_record_is_one_document_whatever_it_holds(read, texts, escaped):
    records = [json.dumps({"text": text}, ensure_ascii=escaped) for text in [*texts, ""]]
    assert read("\n".join(records), "a.jsonl") == texts


def test_another_key_is_typed_or_in_the_preset(read, tmp_path):
    saved = JSONL.replace('"text"', '"body"')
    (tmp_path / "mine.yaml").write_text("json-key: body")

    assert read(saved, "a.jsonl", "--json-key", "body") == DOCUMENTS
    assert read(saved, "a.jsonl", "--preset", str(tmp_path / "mine.yaml")) == DOCUMENTS


def test_text_may_start_with_a_brace(read):
    assert read("{\\rtf1 hello}\n\n{}") == ["{\\rtf1 hello}", "{}"]


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.txt", TEXT.encode("utf-16"), "line 1: not UTF-8"),
        ("a.txt", "plain words".encode("utf-16-le"), "line 1: a zero byte, as UTF-16 has"),
        ("a.txt", "plain words".encode("utf-32-be"), "line 1: a zero byte"),
        ("a.txt", b"tea\n\nwater\n\ncaf\xe9", "line 5: not UTF-8"),
        ("a.txt", " \r\n", "holds no text"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "line 1: a zero byte"),
        ("a.jsonl", '{"text": ""}', "holds no text"),
        ("a.jsonl", JSONL + '{"text": "cut of', "line 3: not JSONL.*Unterminated string"),
        ("a.json", json.dumps([{"text": "a"}]), "line 1: not JSONL"),
        ("a.json", json.dumps({"text": "a"}, indent=1), "line 1: not JSONL"),
        ("a.jsonl", "[" * 100_000, "line 1: not JSONL"),
        ("a.txt", '{"body": "a"}', r"line 1: no 'text' among the keys \['body'\]; --json-key"),
        ("a.jsonl", JSONL + '{"text": null}', "line 3: 'text' must be a string, got null"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: 'text' holds half of a surrogate pair"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_an_unreadable_file_is_named_with_the_cause(read, name, saved, message):
    with pytest.raises(ParametersInvalid, match=f"{name}.*{message}"):
        read(saved, name)


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, JSONL.encode())
    os.close(writer)
    assert list(read_request(["--text", f"/dev/fd/{reader}"]).corpus.documents()) == DOCUMENTS
    os.close(reader)


@pytest.mark.parametrize(
    "line", ["a" * 4095, json.dumps({"text": "a" * 4083})], ids=["txt", "json"]
)
def test_a_large_file_is_streamed_with_progress(tmp_path, capsys, line):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    path, prefix, size = tmp_path / "large", str(tmp_path / "encoded"), 32 * MAX_PARAGRAPH
    path.write_text(f"{line}\n" * (size // 4096))
    tracemalloc.start()
    count = write_dataset(Corpus([path]), prefix, BYTES, as_bytes=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < size / 2
    assert "encoding --text: 100%" in capsys.readouterr().err
    dataset = IndexedDataset(prefix)
    assert len(dataset) == count == (8192 if "{" in line else 32)
    assert dataset.sequence_lengths.sum() == 8192 * (4084 if "{" in line else 4096)
    assert dataset[count - 1][-2:].tolist() == [ord("a"), 256]


def test_a_tokenizer_gives_its_own_ids(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    (tmp_path / "a.txt").write_text("70000 1\n\n2")
    numbers = SimpleNamespace(
        vocab_size=70002, eod=70001, tokenize=lambda text: [*map(int, text.split())]
    )
    write_dataset(Corpus([tmp_path / "a.txt"]), str(tmp_path / "a"), numbers, as_bytes=False)

    dataset = IndexedDataset(str(tmp_path / "a"))
    assert [dataset[0].tolist(), dataset[1].tolist()] == [[70000, 1, 70001], [2, 70001]]


def test_a_scratch_folder_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(ParametersInvalid, match=r"absent/text\.bin.*TMPDIR"):
        write_dataset(Corpus(), str(tmp_path / "absent" / "text"), BYTES, as_bytes=True)
