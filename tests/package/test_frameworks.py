"""Results and converted models in Lightning, in Hugging Face's Trainer and in ONNX."""

import pytest
import torch
import torch.nn.functional as F
from small_models import mlp
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from truth import assert_near, assert_same

import vpkernels as vp

pytestmark = [pytest.mark.host_only, pytest.mark.filterwarnings("ignore:::lightning")]


def test_lightnings_predict_step():
    import lightning

    class Predictor(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.model = vp.convert(net)

        def predict_step(self, batch):
            return self.model(batch), self.model.classify(batch)

    module, x = Predictor(mlp()), torch.randn(48, 4)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    _, (moments, classes) = trainer.predict(module, DataLoader(x, 24))
    with torch.no_grad():
        assert_same(moments, module.model(x[24:]))
        torch.testing.assert_close(classes.entropy, module.model.classify(x[24:]).entropy)


def small_bert():
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_hugging_faces_trainer(tmp_path):
    import transformers

    model = vp.convert(net := small_bert())
    assert model.config is net.config and model.device == torch.device("cpu")
    ids = torch.randint(20, (10, 5))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=10, use_cpu=True
    )
    mean, var = transformers.Trainer(vp.as_tuples(model), arguments).predict(rows).predictions
    with torch.no_grad():
        expected = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert_near(vp.Moments(torch.from_numpy(mean), torch.from_numpy(var)), expected, 1e-3)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_hugging_faces_trainer_with_labels_and_batches_of_different_lengths(tmp_path):
    import transformers

    def padded(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        labels = torch.tensor([row["labels"] for row in rows])
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    def loss(result, labels, **_):
        return F.cross_entropy(result["logits"][0], labels)

    model = vp.convert(small_bert(), method="sampling", check=False, seed=0)
    rows = [{"input_ids": torch.randint(1, 20, (3 + i,)), "labels": i % 2} for i in range(10)]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=4, use_cpu=True, label_names=["labels"]
    )
    options = {"compute_loss_func": loss, "compute_metrics": lambda p: {"ones": p.label_ids.sum()}}
    trainer = transformers.Trainer(vp.as_tuples(model), arguments, padded, **options)
    predictions, label_ids, metrics = trainer.predict(rows)
    batches = [padded(rows[start : start + 4]) for start in (0, 4, 8)]
    labels = torch.cat([batch.pop("labels") for batch in batches])
    with torch.no_grad():
        expected = torch.cat([model(**batch).logits for batch in batches])
    assert_near(vp.Moments(*map(torch.from_numpy, predictions)), expected, 1e-3)
    assert label_ids.tolist() == labels.tolist()
    assert metrics["test_ones"] == 5
    expected_loss = F.cross_entropy(expected.mean, labels).item()
    assert metrics["test_loss"] == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("outputs", "names"),
    [(None, ["mean", "var"]), (lambda y: {"logits": y}, ["logits_mean", "logits_var"])],
)
def test_onnx_outputs_have_names(outputs, names, tmp_path):
    import onnxruntime

    model, x = vp.convert(mlp(), outputs=outputs, method="forward", check=False), torch.randn(3, 4)
    vp.to_onnx(model, x, tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(names, {session.get_inputs()[0].name: x.numpy()})
    expected = model(x)["logits"] if outputs else model(x)
    assert_near(vp.Moments(*map(torch.from_numpy, found)), expected, 1e-3)
