"""What every Hugging Face layout shares: the probe, the report, and working with other tools."""

import copy
import logging
import os
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import transformer_kernels as tk
from transformer_kernels.integrations.layouts.encoders import Bert

from .encoders import (
    TEXT,
    TOKENS,
    assert_close,
    batch_for,
    build,
    fused_runs,
    gradients,
    pair,
    transformers,
)

CLASSIFIER = "AutoModelForSequenceClassification"
LABELS = torch.tensor([0, 1, 1])
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def assert_same_loss(ours, theirs, batch):
    losses = [model(**batch, labels=LABELS).loss for model in (ours, theirs)]
    assert_close(*losses)
    assert_close(gradients(ours, losses[0]), gradients(theirs, losses[1]))


def report_of(model, capsys, **options):
    tk.accelerate(model, verbose=True, **options)
    return capsys.readouterr().err


def test_the_probe_disturbs_nothing_and_needs_no_weights(capsys):
    with torch.device("meta"):
        model = transformers.BertModel(build("bert").config)
    calls, state = [], torch.get_rng_state()
    model.register_forward_pre_hook(lambda *args: calls.append(args))
    with torch.inference_mode():
        assert "fused 3 x BertLayer" in report_of(model, capsys)
    assert torch.equal(state, torch.get_rng_state()) and not calls


def test_a_release_that_computes_something_else_stays_stock(monkeypatch, capsys):
    output = transformers.models.bert.modeling_bert.BertOutput
    monkeypatch.setattr(output, "forward", lambda m, x, skip: m.LayerNorm(m.dense(x) + 1.01 * skip))
    theirs, batch = build("bert"), batch_for("bert")
    ours = copy.deepcopy(theirs)
    with pytest.warns(UserWarning, match="no effect.*does not compute what we expect"):
        assert "left 1 x the layers of BertModel" in report_of(ours, capsys, skip_padding=True)
    assert_close(ours(**batch)[0], theirs(**batch)[0])


def test_a_layout_that_no_longer_fits_stays_stock(monkeypatch, capsys):
    monkeypatch.setattr(Bert, "linears", ("renamed",))
    assert "raised KeyError('renamed')" in report_of(build("bert"), capsys)


@pytest.mark.parametrize(("name", "reason"), [("vit", "text model"), ("albert", "no layout")])
def test_skip_padding_warns_where_it_can_do_nothing(name, reason):
    with pytest.warns(UserWarning, match=reason):
        tk.accelerate(build(name), skip_padding=True)


@pytest.mark.parametrize("name", TEXT)
def test_a_classifier_skips_padding_unasked_unless_it_pools_some(name):
    ours, theirs = pair(name, CLASSIFIER, pad_token_id=1)
    with fused_runs() as runs:
        assert_same_loss(ours, theirs, batch_for(name))
        assert_same_loss(ours, theirs, batch_for(name, "left"))
        ours.base_model(**batch_for(name))
    assert runs == [(TOKENS, 6), (33, 6), (33, 6)]


def test_padding_is_computed_for_whoever_could_see_it():
    ours, theirs = pair("roberta", CLASSIFIER)
    batch, seen = batch_for("roberta"), []
    assert_close(*(m(**batch, output_hidden_states=True).hidden_states for m in (ours, theirs)))
    for path in ("classifier", "roberta.encoder.layer.1", "roberta.encoder.layer.1.output.dense"):
        for model in (ours, theirs):
            module = model.get_submodule(path)
            with module.register_forward_hook(lambda module, args, out: seen.append(args[0])):
                seen.append(model(**batch).logits)
        assert_close(seen[-4:-2], seen[-2:])
    with fused_runs() as runs:
        ours(**batch)
    assert runs == [(TOKENS, 6)]  # though transformers has left its own hooks behind
    ours.classifier = theirs.classifier = nn.Linear(32, 2)
    assert_close(ours(**batch).logits, theirs(**batch).logits)


def test_sentence_transformers_skips_padding_unasked(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    build("bert").save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model, lines = library.SentenceTransformer(str(tmp_path), device="cpu"), ["a b a b", "b"]
    expected = model.encode(lines)
    tk.accelerate(model)
    with fused_runs() as runs:
        assert_close(model.encode(lines), expected)
    assert runs == [(6 + 3, 6)]


def test_changes_after_conversion_take_effect(caplog):
    ours, theirs = pair("bert", skip_padding=True)
    batch = batch_for("bert")
    for model in (ours, theirs):
        layers = model.encoder.layer
        layers[0].attention.self.scaling = 1.0
        layers[0].output.dense.weight.data.mul_(2)
        layers[1].intermediate.intermediate_act_fn = nn.Tanh()
    with fused_runs() as runs, caplog.at_level(logging.INFO, "transformer_kernels"):
        assert_close(ours(**batch)[0], theirs(**batch)[0] * batch["attention_mask"][..., None])
    assert runs == [(TOKENS, 2)] * 2
    assert "its intermediate_act_fn is a torch.nn.modules.activation.Tanh" in caplog.text
    for model in (ours, theirs):
        del model.encoder.layer[1:]
    with fused_runs() as runs:
        assert_close(ours(**batch)[0], theirs(**batch)[0] * batch["attention_mask"][..., None])
    assert runs == [(TOKENS, 2)]


def test_other_ways_to_call():
    ours, theirs = pair("bert")
    ids, mask = batch_for("bert").values()
    restarts = (torch.arange(11) % 4).expand(3, -1)
    for args, kwargs, is_fused in (
        ((ids, mask.float()), {"return_dict": False}, True),
        ((), {"inputs_embeds": torch.randn(3, 11, 32), "attention_mask": mask.bool()}, True),
        ((ids,), {"position_ids": restarts}, True),
        ((ids, mask * torch.tensor([[1], [0], [1]])), {}, True),
        ((ids, torch.ones(3, 1, 11, 11, dtype=torch.bool).tril()), {}, False),
        ((ids,), {"is_causal": True}, False),
    ):
        with fused_runs() as runs:
            assert_close(ours(*args, **kwargs)[0], theirs(*args, **kwargs)[0])
        assert bool(runs) == is_fused


@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert"])
def test_attention_weights(name):
    ours, theirs = pair(name)
    theirs.set_attn_implementation("eager")
    batch = batch_for(name)
    expected = theirs(**batch, output_attentions=True).attentions
    with tk.nn.record_attention(ours) as recorded, fused_runs() as runs:
        ours(**batch)
    keep = batch["attention_mask"][:, None, :, None]
    assert runs
    assert_close([calls[0] * keep for calls in recorded.values()], [w * keep for w in expected])
    ours.set_attn_implementation("eager")
    assert_close(ours(**batch, output_attentions=True).attentions, expected)


def test_a_model_without_a_layout_records_its_attention():
    ours, theirs = pair("albert", embedding_size=8)
    theirs.set_attn_implementation("eager")
    batch = batch_for("albert")
    with tk.nn.record_attention(ours) as recorded:
        ours(**batch)
    assert_close(*recorded.values(), list(theirs(**batch, output_attentions=True).attentions))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, batch = pair("bert", CLASSIFIER)[0].train(), batch_for("bert")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    theirs = build("bert", CLASSIFIER, **NO_DROPOUT).train()
    torch.manual_seed(0)
    with fused_runs() as runs:
        found = gradients(ours, ours(**batch, labels=LABELS).loss)
    assert runs == [(TOKENS, 2)] * 6
    ours.gradient_checkpointing_disable()
    torch.manual_seed(0)  # hidden states end the chain at each layer, so the same seeds are drawn
    ours.bert.skip_padding = True
    assert_close(
        found, gradients(ours, ours(**batch, labels=LABELS, output_hidden_states=True).loss)
    )
    ours = tk.accelerate(copy.deepcopy(theirs))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_loss(ours, theirs, batch)


def test_autocast():
    ours, theirs = pair("bert", CLASSIFIER)
    batch = batch_for("bert")
    exact = theirs(**batch).logits
    with torch.autocast("cpu"), fused_runs() as runs:
        found, plain = ours(**batch).logits, theirs(**batch).logits
        assert ours.bert(**batch)[0].dtype == theirs.bert(**batch)[0].dtype
    assert runs[0] == (TOKENS, 6) and found.dtype == plain.dtype
    assert (found - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("skip_padding", "fullgraph"), [(False, True), (True, True), (True, False)]
)
def test_compile(skip_padding, fullgraph):
    ours, theirs = pair(
        "bert", CLASSIFIER, skip_padding, num_hidden_layers=1 if skip_padding else 2
    )
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    ours.compile(backend=backend, fullgraph=fullgraph)
    assert_same_loss(ours, theirs, batch_for("bert"))
    assert ("index_select" in "".join(graphs)) == skip_padding
    assert "transformer_kernels" in "".join(graphs)


def test_copies_pickles_checkpoints_and_restore(tmp_path):
    ours, theirs = pair("mpnet", CLASSIFIER, skip_padding=True)
    batch, twin = batch_for("mpnet"), copy.deepcopy(ours)
    nn.init.zeros_(ours.mpnet.encoder.layer[0].output.dense.weight)
    with fused_runs() as runs:
        assert_same_loss(twin, theirs, batch)
    assert runs == [(TOKENS, 6)]
    twin.save_pretrained(tmp_path)
    stored = pickle.dumps(twin)
    assert b"transformer_kernels" not in stored
    for model in (type(twin).from_pretrained(tmp_path), pickle.loads(stored), tk.restore(twin)):
        assert torch.equal(model(**batch).logits, theirs(**batch).logits)
    assert [set(vars(m)) for m in twin.modules()] == [set(vars(m)) for m in theirs.modules()]


@pytest.mark.parametrize("accelerates_first", [False, True])
def test_lora(accelerates_first):
    peft = pytest.importorskip("peft")
    models, batch, stock = [], batch_for("bert"), build("bert", CLASSIFIER)
    for model in (copy.deepcopy(stock), stock):
        if accelerates_first and not models:
            tk.accelerate(model)
        torch.manual_seed(0)
        options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 4}
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **options)))
    ours, theirs = models[0] if accelerates_first else tk.accelerate(models[0]), models[1]
    with fused_runs() as runs:
        assert_same_loss(ours, theirs, batch)
        with ours.disable_adapter(), theirs.disable_adapter():
            assert_close(ours(**batch).logits, theirs(**batch).logits)
        assert_close(*(model.merge_and_unload()(**batch).logits for model in (ours, theirs)))
    assert runs == [(TOKENS, 6)] * 3


def test_trainer_follows_the_stock_loss_curve(tmp_path):
    pytest.importorskip("accelerate")
    ours, theirs = pair("bert", CLASSIFIER, **NO_DROPOUT)
    ids, mask = batch_for("bert").values()
    rows = zip(ids, mask, LABELS, strict=True)
    data = [{"input_ids": i, "attention_mask": m, "labels": y} for i, m, y in rows] * 8
    options = {"max_steps": 8, "logging_steps": 1, "learning_rate": 3e-3, "disable_tqdm": True}
    options |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    options |= {"use_cpu": True, "save_strategy": "no", "report_to": []}
    curves = []
    with fused_runs() as runs:
        for model in (ours, theirs):
            arguments = transformers.TrainingArguments(os.fspath(tmp_path), **options)
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            trainer.train()
            curves.append([line["loss"] for line in trainer.state.log_history if "loss" in line])
    assert curves[0] == pytest.approx(curves[1], rel=2e-3) and curves[0][-1] < 0.7 * curves[0][0]
    assert len(runs) == 16 and sum(rows for rows, _ in runs) < 16 * 44


def test_tools_that_need_the_stock_operators():
    ours, theirs = pair("vit")
    batch, counts = batch_for("vit"), []
    for model in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            model(**batch)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    ours, theirs = pair("bert", CLASSIFIER, num_hidden_layers=1)
    batch = batch_for("bert")
    exported = torch.export.export(ours, (), batch).module()
    assert_close(exported(**batch).logits, theirs(**batch).logits)
    on_meta = {name: tensor.to("meta") for name, tensor in batch.items()}
    assert ours.to("meta")(**on_meta).logits.shape == (3, 2)
