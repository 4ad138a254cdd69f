"""Presets and flags, up to the command line that Megatron's parser gets."""

import subprocess
import sys
from importlib import metadata

import pytest

from mindspeed_rope import ParametersInvalid
from mindspeed_rope.cli import main
from mindspeed_rope.pretrain.flags import command_line
from mindspeed_rope.pretrain.request import Parser, read_request

PRESET = "# Größe\nnum-layers: 3\nswiglu: true\nlr: 1e-3\nmrope-section: [1, 2]\n"


@pytest.fixture(scope="module")
def parser():
    from megatron.training.arguments import add_megatron_arguments

    return add_megatron_arguments(Parser(allow_abbrev=False))


@pytest.fixture
def parse(parser, tmp_path):
    def parse(typed="", preset=None):
        argv = typed.split()
        if preset is not None:
            path = tmp_path / "mine.yaml"
            path.write_bytes(preset.encode() if isinstance(preset, str) else preset)
            argv += ["--preset", str(path)]
        return parser.parse_args(command_line(read_request(argv), parser))

    return parse


@pytest.mark.parametrize(
    "saved",
    [
        PRESET.replace("\n", "\r\n"),
        PRESET.encode("utf-8-sig"),
        PRESET.encode("utf-16"),
        "---\n\n" + PRESET.replace("\n", "  \n\n"),
        PRESET.replace("num-layers", "num_layers").replace("lr", "--lr"),
        PRESET.replace("true", "Yes").replace("3\n", "'3'\n", 1).replace("[1, 2]", "\n- 1\n- 2"),
    ],
)
def test_preset_as_people_save_it(parse, saved):
    args = parse(preset=saved)

    assert args == parse(preset=PRESET)
    assert (args.num_layers, args.swiglu, args.lr, args.mrope_section) == (3, True, 1e-3, [1, 2])


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ("", "must hold lines"),
        ("--num-layers 3", "must hold lines"),
        ("lr: 1\n\tswiglu: true", "line 2: not valid YAML"),
        (PRESET.encode("latin-1"), "not UTF-8"),
        ("model:\n  lr: 1", "line 1: a flag takes a value or a list"),
        ("num-layers: 1\nnum_layers: 2", "line 2: num-layers is set twice"),
        ("lr: 1\nnum-layer: 2", "line 2: unknown flag --num-layer; did you mean --num-layers"),
        ("rope-fusion: false", "did you mean --no-rope-fusion"),
        ("num-layers: many", "line 1: argument --num-layers: invalid int value: 'many'"),
        ("num-layers: [1, 2]", "line 1: unrecognized arguments: 2"),
        ("num-layers:", "line 1: num-layers has no value"),
        ("bf16:", "line 1: bf16 has no value"),
        ("bf16: []", "line 1: bf16 has no value"),
        ("bf16: ''", "takes true or false, got ''"),
        *((f"save: {null}", "save has no value") for null in ("null", "NULL", "~", "None")),
        ("text: [a.txt, null]", "text has no value"),
        ("save: ${NOT_SET_ANYWHERE}/x", "variable NOT_SET_ANYWHERE is not set"),
        pytest.param("lr: " + "[" * 1000 + "]" * 1000, "nested too deeply", id="deep list"),
        pytest.param("lr: " + "{a: " * 1000 + "}" * 1000, "nested too deeply", id="deep map"),
        (PRESET[8:].encode("utf-16-le"), "not UTF-8"),
        ("json-key: [a, b]", "takes one key"),
        ("swiglu: 2", "takes true or false, got '2'"),
        ("text:", "text has no value"),
    ],
)
def test_bad_preset_is_named_with_the_cause(parse, preset, message):
    with pytest.raises(ParametersInvalid, match=f"mine.yaml.*{message}"):
        parse(preset=preset)


@pytest.mark.parametrize(
    ("typed", "preset", "expected"),
    [
        ("--num-layers=5", "num-layers: 3", {"num_layers": 5}),
        ("--fp16", "bf16: true", {"fp16": True, "bf16": False}),
        ("--squared-relu", "swiglu: true", {"squared_relu": True, "swiglu": False}),
        (
            "--no-inference-text-gen-server-logging",
            "inference-text-gen-server-logging: true",
            {"inference_text_gen_server_logging": False},
        ),
        ("--mock-data", "data-path: absent", {"mock_data": True, "data_path": None}),
        ("--mock-data", "text: absent.txt", {"mock_data": True}),
        ("--train-samples 80", "lr-decay-iters: 5", {"train_iters": None, "lr_decay_iters": None}),
        ("--lr-warmup-iters 3", None, {"lr_warmup_iters": 3, "lr_warmup_fraction": None}),
        ("--seq-length 4096", None, {"max_position_embeddings": 4096}),
        ("--global-batch-size 12", None, {"micro_batch_size": 4}),
        ("--global-batch-size 12", "micro-batch-size: 3", {"micro_batch_size": 3}),
        ("--tokenizer-type TikTokenizer", None, {"vocab_size": None}),
        ("--eval-interval 5", None, {"eval_iters": 10, "split": "9,1,0"}),
        ("--eval-iters 0", None, {"eval_iters": 0, "split": "1,0,0"}),
        ("--use-checkpoint-args", None, {"hidden_size": None, "max_position_embeddings": None}),
        ("", "save: 'null'", {"save": "null"}),
        ("", "position-embedding-type: none", {"position_embedding_type": "none"}),
        ("", "swiglu: false", {"swiglu": False}),
        (
            "--context-parallel-size 2",
            "dataloader-inter-document-masking: true",
            {"calculate_per_token_loss": True},
        ),
    ],
)
def test_typed_flags_beat_preset_and_defaults(parse, typed, preset, expected):
    args = parse(typed, preset)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--preset absent.yaml", "cannot read preset absent.yaml"),
        ("--text absent.txt", "cannot read --text absent.txt"),
        ("--text .", "cannot read --text .: Is a directory"),
        ("--text absent.txt --mock-data", "not --text and --mock-data"),
        ("--data-path 0.5 absent", "there is no absent.idx"),
        ("--valid-data-path=absent", "--valid-data-path: there is no absent.idx"),
        ("--train-iters 0", "--train-iters must be at least 1, got 0"),
        ("--lr fast", "--lr: invalid float value"),
        ("notes.txt", "unrecognized arguments: notes.txt"),
        ("--use-varlen-dataset", "mindspeed-rope run"),
        ("--json-key body", "--json-key needs --text"),
        ("--data-cache-path cache", "--data-cache-path needs --data-path"),
    ],
)
def test_bad_command_line(parse, typed, message):
    with pytest.raises(ParametersInvalid, match=message):
        parse(typed)


def test_a_source_that_is_switched_off_leaves_the_built_in_text(tmp_path):
    (tmp_path / "mine.yaml").write_text("mock-data: false")
    assert read_request(["--preset", str(tmp_path / "mine.yaml")]).corpus


@pytest.mark.parametrize(
    ("typed", "preset"),
    [("", "save: ~/x"), ("", "save: '~/x'"), ("", "save: $HOME/x"), ("--save=~/x", None)],
)
def test_paths_may_start_at_home(parse, monkeypatch, tmp_path, typed, preset):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse(typed, preset).save == str(tmp_path / "x")


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"mindspeed-rope {metadata.version('mindspeed-rope')}\n"


@pytest.mark.slow
def test_files_are_checked_before_megatron_is_imported():
    program = (
        "import sys; sys.modules['megatron'] = None\n"
        "from mindspeed_rope.cli import main\n"
        "sys.exit(main(['pretrain', '--preset', 'absent.yaml']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.returncode == 2
    assert "cannot read preset absent.yaml" in done.stderr
