"""Results and converted models in Lightning, in Hugging Face's Trainer and in ONNX."""

import pytest
import torch
from small_models import mlp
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


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_hugging_faces_trainer(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model = vp.convert(transformers.BertForSequenceClassification(config))
    assert model.config is config and model.device == torch.device("cpu")
    ids = torch.randint(20, (10, 5))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=10, use_cpu=True
    )
    mean, var = transformers.Trainer(vp.as_tuples(model), arguments).predict(rows).predictions
    with torch.no_grad():
        expected = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert_near(vp.Moments(torch.from_numpy(mean), torch.from_numpy(var)), expected, 1e-3)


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
