"""Hugging Face models with labels: the fused loss runs, and the logits stay right."""

import copy
import logging
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk

transformers = pytest.importorskip("transformers")

from transformer_kernels.integrations import lazy_logits  # noqa: E402

from .language_models import MODELS, batch, build  # noqa: E402


class Counts:
    fused = formed = 0


@pytest.fixture
def counts(monkeypatch):
    """How often the fused loss ran, and how often all the logits were formed."""
    if tk.ops.routing.choose("linear_cross_entropy", torch.empty(1)) == "torch":
        pytest.skip("there are no kernels")
    found, loss, logits = Counts(), lazy_logits.projected_loss, lazy_logits.Projection.logits

    def fused(*args):
        found.fused += 1
        return loss(*args)

    def formed(self):
        found.formed += 1
        return logits(self)

    monkeypatch.setattr(lazy_logits, "projected_loss", fused)
    monkeypatch.setattr(lazy_logits.Projection, "logits", formed)
    return found


def pair(name="llama"):
    theirs = build(name)
    return tk.accelerate(copy.deepcopy(theirs)), theirs


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    found, expected = (
        torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])
        for model in (ours, theirs)
    )
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_logits(name, counts, capsys):
    theirs = build(name)
    ours, inputs = tk.accelerate(copy.deepcopy(theirs), verbose=True), batch(theirs)
    assert f"fused 1 x the loss of {type(ours).__name__}" in capsys.readouterr().err
    found, expected = ours(**inputs), theirs(**inputs)
    found.loss.backward()
    expected.loss.backward()
    assert (counts.fused, counts.formed) == (1, 0)
    assert_close(found.loss, expected.loss)
    assert_same_gradients(ours, theirs)
    assert_close(found.logits, expected.logits, 1e-4)


@pytest.mark.parametrize("name", ["gemma2", "bert", "bart"])
@pytest.mark.parametrize("mode", ["bfloat16", "autocast", "scaled float16"])
def test_low_precision(name, mode, counts):
    models, dtype = pair(name), torch.float16 if "scaled" in mode else torch.bfloat16
    inputs, outputs = batch(models[0]), []
    for model in models:
        model.to(dtype if mode == "bfloat16" else torch.float32)
        with torch.autocast("cpu", dtype, enabled=mode != "bfloat16"):
            outputs.append(model(**inputs))
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled="scaled" in mode)
        scaler.scale(outputs[-1].loss).backward()
    assert (counts.fused, counts.formed) == (1, 0)
    assert_close(outputs[0].loss, outputs[1].loss, 1e-2)
    assert_same_gradients(*models, 0.08)
    assert outputs[0].logits.dtype == outputs[1].logits.dtype
    assert (outputs[0].logits - outputs[1].logits).norm() < 0.03 * outputs[1].logits.norm()


def test_item_counts_shifted_labels_tuples_and_checkpointing(counts):
    models = pair()
    inputs = batch(models[0])
    inputs |= {"shift_labels": inputs["labels"].flip(0), "num_items_in_batch": torch.tensor(7)}
    outputs = []
    for model in models:
        name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        getattr(model.train(), f"{name}_checkpointing_enable")()
        for _ in range(2):
            loss, logits = model(**inputs, return_dict=False, use_cache=False)
            loss.backward()
        outputs.append((loss, logits))
    assert (counts.fused, counts.formed) == (2, 0)
    assert_close(*outputs, 1e-4)
    assert_same_gradients(*models)


def written_through_a_view(logits):
    copy = logits.clone()
    logits[:, 0].mul_(2)
    return copy + logits.view(-1).view_as(copy)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


READERS = {
    "slice": lambda x: x[:, :-1].contiguous().log_softmax(-1),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), torch.arange(x.size(0) * x.size(1))),
    "in place": lambda x: x.div_(3),
    "view in place": written_through_a_view,
    "new shape in place": lambda x: x.transpose_(0, 1) + 0,
    "function": Doubled.apply,
    "list": lambda x: torch.cat([x, x.half().float()]),
    "our op": lambda x: tk.softmax(x, -1),
}


@pytest.mark.parametrize("name", ["bert", "gemma2"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_whoever_reads_the_logits_gets_their_gradients(name, reader, counts):
    models, results = pair(name), []
    inputs = batch(models[0])
    for model in models:
        out = model(**inputs)
        results.append(reader(out.logits))
        (out.loss + results[-1].square().mean()).backward()
    assert counts.fused == 1
    assert_close(*results, 2e-3)
    assert_same_gradients(*models)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode, counts):
    ours = pair()[0].bfloat16()
    inputs = batch(ours)
    with mode():
        logits, expected = ours(**inputs).logits, ours(inputs["input_ids"]).logits
    assert (counts.fused, counts.formed) == (1, 0)
    ours.lm_head.weight.data.zero_()
    logits, expected = logits.float(), expected.float()
    assert (logits.cpu().numpy() == expected.numpy()).all()
    assert logits.tolist() == expected.tolist()
    assert repr(logits) == repr(expected)
    for twin in (pickle.loads(pickle.dumps(logits)), copy.deepcopy(logits), logits.detach()):
        assert type(twin) is torch.Tensor
        assert torch.equal(twin, expected)


@pytest.mark.parametrize("way", ["retain_grad", "hook", "grad"])
def test_the_gradient_of_the_logits_themselves(way, counts):
    models, grads = pair("gemma2"), []
    inputs = batch(models[0])
    for model in models:
        out = model(**inputs)
        if way == "hook":
            out.logits.register_hook(grads.append)
        elif way == "grad":
            grads += torch.autograd.grad(out.loss, out.logits, retain_graph=True)
        else:
            out.logits.retain_grad()
        out.loss.backward()
        grads += [out.logits.grad] if way == "retain_grad" else []
    assert counts.fused == 1
    assert_close(*grads, 1e-7)
    assert_same_gradients(*models)


def test_logits_outlive_an_optimizer_step(counts):
    ours, theirs = pair("bert")
    inputs = batch(ours)
    out = ours(**inputs)
    out.loss.backward()
    torch.optim.AdamW(ours.parameters(), lr=1, fused=True).step()
    assert counts.formed == 0
    assert_close(out.logits, theirs(**inputs).logits, 1e-4)


def test_assigning_data(counts):
    ours, _ = pair()
    inputs, plain = batch(ours), torch.empty(0)
    logits = ours(**inputs).logits
    plain.data = logits  # torch asks no subclass about this
    with pytest.raises(RuntimeError, match="data pointer"):
        plain.data_ptr()
    logits.data = other = torch.randn(3, 5).t().double()
    assert torch.equal(logits + 0, other)


def test_a_resized_head_is_stock_until_it_is_accelerated(counts, caplog):
    ours, _ = pair()
    ours.resize_token_embeddings(1600, mean_resizing=False)
    inputs = batch(ours)
    with caplog.at_level(logging.INFO, "transformer_kernels"):
        expected = ours(**inputs).loss
    assert "call accelerate again" in caplog.text
    assert_close(tk.accelerate(ours)(**inputs).loss, expected)
    assert counts.fused == 1


def test_logits_are_never_stale(counts):
    ours, _ = pair()
    logits = ours(**batch(ours)).logits
    ours.lm_head.weight.data[5, 3] += 1e-6
    with pytest.raises(RuntimeError, match="has changed since its forward pass"):
        logits.sum()


def test_logits_that_nobody_holds_are_freed_and_copy_no_weight(counts, monkeypatch):
    monkeypatch.delattr(lazy_logits.Projection, "copy_weight")
    ours, _ = pair("gemma2")
    out = ours(**batch(ours))
    loss, projection = out.loss, weakref.ref(out.logits.projection)
    del out
    loss.backward()
    assert projection() is None


def test_ignored_rows_and_a_frozen_head_cost_nothing(counts, monkeypatch):
    ours, _ = pair("bert")
    ours.get_output_embeddings().requires_grad_(False)
    inputs, shapes, product = batch(ours), [], tk.backends.products._is_ours
    monkeypatch.setattr(
        tk.backends.products, "_is_ours", lambda *a: shapes.append(a[2:]) or product(*a)
    )
    ours(**inputs).loss.backward()
    rows, classes = int((inputs["labels"] != -100).sum()), ours.config.vocab_size
    assert [s for s in shapes if classes in s] == [(rows, 32, classes), (rows, classes, 32)]


def test_a_hook_on_the_head_gets_plain_logits(counts, capsys, caplog):
    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, out: out * 2)
    inputs = batch(models[0])
    with caplog.at_level(logging.INFO, "transformer_kernels"):
        found, expected = (model(**inputs) for model in models)
    assert "is not fused: its output layer has a hook" in caplog.text
    assert type(found.logits) is torch.Tensor
    assert_close(found.loss, expected.loss)
    tk.accelerate(models[1], verbose=True)
    assert "the loss of LlamaForCausalLM: its output layer has a hook" in capsys.readouterr().err


def test_an_unknown_step_gives_the_stock_loss(counts, caplog):
    models = pair()
    inputs, losses = batch(models[0]), []
    for model in models:
        model.loss_function = lambda logits, labels, **_: F.cross_entropy(
            (logits / 2).tanh().flatten(0, 1) * 3, labels.flatten()
        )
        with caplog.at_level(logging.INFO, "transformer_kernels"):
            losses.append(model(**inputs).loss)
        losses[-1].backward()
    assert counts.fused == 0
    assert "does more to its logits" in caplog.text
    assert_close(*losses)
    assert_same_gradients(*models)


def test_copies_pickles_and_restore(counts):
    ours, theirs = pair()
    inputs = batch(ours)
    assert type(ours(inputs["input_ids"]).logits) is torch.Tensor
    expected = theirs(**inputs).loss
    assert_close(copy.deepcopy(ours)(**inputs).loss, expected)
    assert counts.fused == 1
    assert b"transformer_kernels" not in pickle.dumps(ours)
    assert_close(tk.restore(ours)(**inputs).loss, expected)
    assert counts.fused == 1
    assert vars(ours).keys() == vars(theirs).keys()


@pytest.mark.parametrize(
    ("name", "fullgraph"), [("gemma2", False), ("distilbert", False), ("llama", True)]
)
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compile(name, fullgraph, counts):
    torch.compiler.reset()
    ours, theirs = pair(name)
    inputs, graphs = batch(ours), []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(ours, backend=backend, fullgraph=fullgraph)
    for _ in range(2):
        graphs_before = len(graphs)
        found, expected = compiled(**inputs), theirs(**inputs)
        found.loss.backward()
        expected.loss.backward()
    assert len(graphs) == graphs_before > 0
    assert any("embedding" in graph.code and "attention" in graph.code for graph in graphs)
    assert (counts.fused, counts.formed) == (0 if fullgraph else 2, 0)
    assert fullgraph or not found.logits.projection.may_sync
    assert_close((found.loss, found.logits), (expected.loss, expected.logits), 1e-4)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer(lora, counts, tmp_path):
    pytest.importorskip("accelerate")
    theirs = build("llama")
    inputs = batch(theirs)
    data = [{name: rows[i] for name, rows in inputs.items()} for i in range(4)] * 2
    if lora:
        peft = pytest.importorskip("peft")
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(task_type="CAUSAL_LM"))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    options |= {"use_cpu": True, "bf16": True, "learning_rate": 1e-2, "save_strategy": "no"}
    results = []
    for model in (tk.accelerate(copy.deepcopy(theirs)), theirs):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, report_to=[], **options),
            train_dataset=data,
            compute_metrics=lambda out: {"spread": out.predictions.std()},
        )
        loss = trainer.train().training_loss
        if not results:
            assert (counts.fused, counts.formed) == (6, 0)
        metrics = trainer.evaluate(data)
        results.append(torch.tensor([loss, metrics["eval_loss"], metrics["eval_spread"]]))
    assert_close(*results, 3e-3)
