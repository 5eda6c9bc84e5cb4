import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

for module in ("onnx", "onnxruntime", "tokenizers", "safetensors"):
    pytest.importorskip(module)

import onnx  # noqa: E402
from onnxruntime import InferenceSession  # noqa: E402

from examples.onnx_translate import OnnxTranslator, run  # noqa: E402
from transformer_kernels.cli import main  # noqa: E402
from transformer_kernels.seq2seq import Seq2SeqTransformer, checkpoint, onnx_graphs  # noqa: E402
from transformer_kernels.seq2seq.batches import padded  # noqa: E402
from transformer_kernels.seq2seq.export import FILES, export_onnx  # noqa: E402
from transformer_kernels.seq2seq.lengths import TargetLengths  # noqa: E402
from transformer_kernels.seq2seq.text import as_lines, clean  # noqa: E402
from transformer_kernels.seq2seq.translator import Translator  # noqa: E402

from ..modules.comparison import randomized  # noqa: E402

MODEL = Path(__file__).parent / "format-1"
EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_translate.py"
TEXTS = [
    "ka 4 le mi",
    "no ku",
    " ",
    "mi\u2028mi 7 ku\x1c no ka le le 3 ku",
    "a </s> <pad> e\u0301 犬",
]
OPTIONS = [
    {
        "norm_first": norm_first,
        "activation": activation,
        "tie_embeddings": tied,
        "shared_vocabulary": tied == norm_first,
        "positions": "interleaved" if tied else "concatenated",
    }
    for norm_first, activation, tied in itertools.product(
        (True, False), ("relu", "gelu"), (True, False)
    )
]
# Each of these is in the operator table of ONNX Runtime Web's WebGPU provider, at opset 17. Its
# WebAssembly provider has every operator.
WEB_OPERATORS = {
    *("Add", "Concat", "Div", "Equal", "Erf", "Gather", "Gemm", "LayerNormalization", "MatMul"),
    *("Mul", "Range", "Relu", "Reshape", "Shape", "Softmax", "Transpose", "Unsqueeze", "Where"),
}
CLIENT = """
import json, runpy, sys
from pathlib import Path
sys.modules["torch"] = sys.modules["transformer_kernels"] = sys.modules["onnx"] = None
example = runpy.run_path(sys.argv[1])
folders, texts = json.load(sys.stdin)
for folder in folders:
    client = example["OnnxTranslator"](Path(folder))
    ids = [source.ids for source in client.tokenizer.encode_batch(texts)]
    print(json.dumps([client.generate(example["np"].int32(ids)), client.translate(texts)]))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each model's folder and its export's. The first is the stored checkpoint."""
    root, vocabulary = tmp_path_factory.mktemp("exports"), checkpoint.Checkpoint(MODEL).vocabulary()
    folders = [MODEL]
    for index, options in enumerate(OPTIONS):
        torch.manual_seed(index)
        sizes = (len(vocabulary), len(vocabulary), 24, 3, 2, 40)
        model = randomized(Seq2SeqTransformer(*sizes, max_length=60, **options))
        folders.append(root / f"model-{index}")
        lengths, prefix = TargetLengths(index / 2, 20), "copy:" if index % 3 else None
        checkpoint.save(folders[-1], checkpoint.Bundle(model, vocabulary, lengths, prefix))
    return [(f, export_onnx(f, root / f"{f.name}-onnx")[0].parent) for f in folders]


def test_onnx_runtime_alone_gives_our_tokens(exports):
    request = json.dumps([[str(exported) for _, exported in exports], TEXTS])
    command = [sys.executable, "-c", CLIENT, EXAMPLE]
    done = subprocess.run(command, input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert answers[0][1][:3] == ["ka le mi", "no ku", ""]
    for (folder, exported), (tokens, texts) in zip(exports, answers, strict=True):
        ours = Translator.load(folder, "cpu")
        assert texts == ours.translate(TEXTS, num_beams=1)
        sources = ours.vocabulary.encode(as_lines(TEXTS), ours.model.max_length, False)
        limits = json.loads((exported / "export.json").read_text())["max_new_tokens"]
        limits = torch.tensor([limits[len(ids)] for ids in sources])
        expected = ours.model.generate(padded(sources, "cpu"), limits)
        assert torch.equal(padded(tokens, "cpu"), expected)


@pytest.mark.parametrize("index", range(len(OPTIONS) + 1))
def test_each_steps_logits_are_ours(exports, index):
    model, client = checkpoint.Checkpoint(exports[index][0]).model().eval(), exports[index][1]
    client, config = OnnxTranslator(client), json.loads((client / "export.json").read_text())
    source = torch.tensor([[5, 6, 7, 8, 2], [9, 2, 0, 0, 0], [0, 3, 0, 11, 2], [0, 0, 0, 0, 0]])
    target = torch.randint(3, 200, (4, 7), generator=torch.Generator().manual_seed(0))
    state = run(client.encoder, {"source_ids": source.int().numpy()})
    empty = np.zeros((4, config["heads"], 0, config["head_size"]), np.float32)
    state |= {each.name: empty for each in client.decoder.get_inputs() if "past" in each.name}
    for tokens, expected in zip(target.T, model(source, target).unbind(1), strict=True):
        step = run(client.decoder, state | {"token_ids": tokens.int().numpy()})
        torch.testing.assert_close(torch.tensor(step.pop("logits")), expected, atol=3e-5, rtol=1e-5)
        state |= {name.replace("present", "past"): cache for name, cache in step.items()}


def test_the_graphs_are_valid_and_keep_to_the_web_builds_operators(exports):
    used = set()
    for path in (path for _, folder in exports for path in folder.glob("*.onnx")):
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)]
        types = {each.type.tensor_type.elem_type for each in model.graph.input}
        assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT32}
        used |= {node.op_type for node in model.graph.node}
    assert used == WEB_OPERATORS


def test_the_tokenizer_cleans_as_we_do(exports):
    client = OnnxTranslator(exports[0][1])
    texts = [*TEXTS, "", "<s>", *(f"{chr(c)}ka{chr(c) * 2}le{chr(c)}" for c in range(0x3100))]
    expected = checkpoint.Checkpoint(MODEL).vocabulary().encode(as_lines(texts), 1024, False)
    assert [client.tokenizer.encode(text).ids for text in texts] == expected
    assert list(map(client.clean, texts)) == list(map(clean, texts))


def test_the_graphs_refuse_more_than_max_length(exports):
    client = OnnxTranslator(exports[1][1])
    with pytest.raises(Exception, match=r"while running (Gather|Add) node"):
        run(client.encoder, {"source_ids": np.full((1, 61), 5, np.int32)})
    state = run(client.encoder, {"source_ids": np.full((1, 60), 5, np.int32)})
    state |= {name.replace("source", "past"): x for name, x in state.items() if "bias" not in name}
    with pytest.raises(Exception, match="out of data bounds"):
        run(client.decoder, state | {"token_ids": np.int32([5])})


def test_the_command_and_the_example(tmp_path, capsys):
    assert main(["export", str(MODEL), "--output", str(tmp_path / "a" / "b")]) == 0
    assert "decoder.onnx" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path / "a" / "b")) == sorted(FILES)
    command = [sys.executable, EXAMPLE, tmp_path / "a" / "b", "ka 4 le mi", "no ku"]
    assert subprocess.check_output(command, text=True) == "ka le mi\nno ku\n"


def test_refusals_change_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODEL, "model")
    shutil.copytree(MODEL.with_name("format-2"), "tuned")
    export_onnx("model", "old")
    for name in ("t5/config.json", "t5/tokenizer.json", "t5/model.safetensors", "file"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
    Path("odd/decoder.onnx").mkdir(parents=True)
    before = contents(tmp_path)
    for arguments, message in {
        "model --output old": "--overwrite",
        "model --output model --overwrite": "holds a model",
        "model --output t5 --overwrite": "holds a model",
        "model --output file --overwrite": "is a file",
        "model --output file/inside": "Not a directory",
        "model --output odd --overwrite": "is a folder",
        "tuned --output new": "a fine-tuned Hugging Face model",
        "t5 --output new": "Hugging Face",
        "google-t5/t5-small --output new": "Hugging Face",
    }.items():
        assert main(["export", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    monkeypatch.setattr(onnx_graphs, "_MOST_WEIGHT_BYTES", 1000)
    assert main(["export", "model", "--output", "old", "--overwrite"]) == 1
    assert "an ONNX file holds" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_overwrite_keeps_other_files(exports, tmp_path):
    export_onnx(MODEL, tmp_path)
    (tmp_path / "index.html").write_text("mine")
    for path in export_onnx(exports[1][0], tmp_path, overwrite=True):
        assert path.read_bytes() == (exports[1][1] / path.name).read_bytes()
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("output", ["old", "new/inside"])
def test_a_failed_write_leaves_no_trace(exports, tmp_path, monkeypatch, error, output):
    export_onnx(MODEL, tmp_path / "old")
    before, calls = contents(tmp_path), itertools.count(1)

    def fsync(descriptor):
        if next(calls) == len(FILES):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(error)):
        export_onnx(exports[1][0], tmp_path / output, overwrite=True)
    assert contents(tmp_path) == before


def test_without_its_extra_the_command_names_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in ("export", "onnx_graphs"):
        monkeypatch.delitem(sys.modules, f"transformer_kernels.seq2seq.{name}")
        monkeypatch.delattr(f"transformer_kernels.seq2seq.{name}")
    assert main(["export", str(MODEL), "--output", str(tmp_path)]) == 1
    assert "[export]" in capsys.readouterr().err


def ids(*shape):
    """With padding at the end and inside, and a row of nothing else."""
    batch = torch.randint(3, 30, shape)
    batch[0, 2:] = batch[-1, 1:2] = batch[2:3] = 0
    return batch


@pytest.mark.parametrize(("index", "strict"), [(0, False), (7, True)])
def test_torch_export_of_forward_has_dynamic_sizes(index, strict):
    model = randomized(Seq2SeqTransformer(30, 30, 16, 2, 1, 24, **OPTIONS[index])).eval()
    batch, source, target = torch.export.dims("batch", "source", "target")
    sizes = ({0: batch, 1: source}, {0: batch, 1: target})
    program = torch.export.export(
        model, (ids(2, 5), ids(2, 4)), dynamic_shapes=sizes, strict=strict
    )
    assert "transformer_kernels" not in program.graph_module.code
    for inputs in ((ids(4, 9), ids(4, 11)), (ids(1, 1), ids(1, 1))):
        torch.testing.assert_close(program.module()(*inputs), model(*inputs), atol=1e-5, rtol=1e-5)


def test_torch_onnx_export_of_forward_has_dynamic_sizes(tmp_path):
    pytest.importorskip("onnxscript")
    model = randomized(Seq2SeqTransformer(30, 30, 16, 2, 1, 24)).eval()
    sizes = ({0: "batch", 1: "source"}, {0: "batch", 1: "target"})
    torch.onnx.export(model, (ids(2, 5), ids(2, 4)), tmp_path / "m.onnx", dynamic_shapes=sizes)
    session = InferenceSession(tmp_path / "m.onnx")
    for source, target in ((ids(4, 9), ids(4, 11)), (ids(1, 1), ids(1, 1))):
        (out,) = session.run(None, {"src_ids": source.numpy(), "tgt_ids": target.numpy()})
        torch.testing.assert_close(torch.tensor(out), model(source, target), atol=1e-5, rtol=1e-5)
