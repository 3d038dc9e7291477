"""Precision, CUDA graphs and a GPU's errors, with stand-ins for the parts that need a GPU."""

import contextlib
import gc
import weakref
from unittest.mock import Mock

import pytest

from tests.support.pytorch import torch

# isort: split
from torch import nn

from agpt_core.base.errors import InputError
from agpt_core.experiment.config import resolve
from agpt_core.experiment.stages.callbacks import Checkpointer
from agpt_core.experiment.workspaces import Stopped
from agpt_core.models.generation import generate
from agpt_core.models.pytorch.devices import open_device
from agpt_core.models.pytorch.plugin import ModuleModel
from agpt_core.plugins import optimizer, torch_model
from agpt_core.training.engine import make_model
from agpt_core.training.pytorch.engine import TorchEngine
from agpt_core.training.trainer import Trainer
from tests.support import encode, prose, run_here, weights

TOKENS, TOKENIZER = encode(prose(5000))
OWN = {"model.kind": "own", "model.seq_len": 16, "train.steps": 8}


def register(before_head=lambda self, x: None):
    @torch_model("own")
    class Own(nn.Module):
        def __init__(self, vocab_size, recurrent=False):
            super().__init__()
            self.embed = nn.Embedding(vocab_size, 8)
            self.rnn = nn.LSTM(8, 8, batch_first=True) if recurrent else None
            self.head = nn.Linear(8, vocab_size)
            self.notes = {}

        def forward(self, tokens):
            x = self.embed(tokens)
            before_head(self, x)
            return self.head(x)


class PretendCuda(str):
    """PyTorch takes it for the CPU, and agpt for a GPU."""

    type = "cuda"
    index = 0


@pytest.fixture
def on_cuda(monkeypatch):
    """Makes trainers on a pretend GPU, whose graphs replay nothing."""
    monkeypatch.setattr("agpt_core.models.pytorch.model.open_device", lambda _: PretendCuda("cpu"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "default_generators", [Mock()])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for name in ("Stream", "CUDAGraph", "synchronize", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(TorchEngine, "flops_worth_compiling", float("inf"))

    def trainer(settings):
        config = resolve(settings | {"train.device": "cuda"})
        model = make_model(config.kind, config.model, TOKENIZER.size, config.train)
        model.initialize(0, "scaled")
        return Trainer(model, TOKENS, config.train, seed=0)

    return trainer


def test_a_modules_python_runs_at_every_step_unless_a_graph_is_asked_for(on_cuda, monkeypatch):
    register(lambda self, _: self.notes.update(calls=self.notes.get("calls", 0) + 1))
    asked = on_cuda(OWN | {"train.cuda_graph": True})
    monkeypatch.setattr(TorchEngine, "flops_worth_compiling", 0)
    default = on_cuda(OWN)
    found = []
    for trainer in (default, asked):
        trainer.run()
        engine = trainer.engine
        found.append((engine.precision, engine.step_mode, trainer.model.module.notes["calls"]))
    assert found == [("float32", "eager", 8), ("float32", "CUDA graph", 4)]


def test_a_sample_frees_no_table_that_a_graph_reads(on_cuda):
    def cache_by_length(self, x):
        if len(self.notes.get("table", ())) != x.shape[1]:
            self.notes["table"] = torch.ones(x.shape[1])

    register(cache_by_length)
    trainer = on_cuda(OWN | {"train.cuda_graph": True})
    trainer.run()
    table = weakref.ref(trainer.model.module.notes["table"])
    list(generate(trainer.model, TOKENIZER, tokens=2))
    assert table() is not None
    assert table() is not trainer.model.module.notes["table"]


def test_cuda_is_seeded_once_and_anew_on_a_resume(on_cuda):
    register()
    first, second = on_cuda(OWN), on_cuda(OWN)
    seeding = torch.cuda.default_generators[0].manual_seed
    seeding.reset_mock()
    first.advance()
    second.restore(first.state())
    first.run()
    second.run()
    seeds = [call.args for call in seeding.call_args_list]
    assert len(seeds) == len(set(seeds)) == 2


def test_cudnns_recurrent_layers_never_get_autocast(on_cuda):
    register()
    mixed = OWN | {"train.precision": "mixed"}
    assert on_cuda(mixed).engine.precision == "bfloat16"
    assert on_cuda(mixed | {"model.recurrent": True}).engine.precision == "float32"


@pytest.mark.parametrize("keys", [{}, {"train.cuda_graph": True}, {"train.optimizer": "sgd"}])
def test_a_finished_engine_is_freed_without_the_garbage_collector(on_cuda, keys):
    register()
    optimizer("sgd")(lambda parameters, lr: torch.optim.SGD(parameters, lr))
    on_cuda(OWN | keys).run()  # PyTorch's lazy imports keep the frames that set them off
    trainer = on_cuda(OWN | keys)
    trainer.run()
    parts = [weakref.ref(trainer.engine), weakref.ref(trainer.engine.optimizer)]
    gc.disable()
    try:
        del trainer
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


def test_no_pass_has_tf32_though_a_module_turns_it_on(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(ModuleModel, "is_pretrained", lambda _: False)  # it keeps no logits
    seen = set()

    def watch(self, _):
        cudnn = torch.backends.cudnn
        seen.add((self.training, torch.get_float32_matmul_precision(), cudnn.allow_tf32))
        torch.set_float32_matmul_precision("high")
        cudnn.allow_tf32 = True

    register(watch)
    try:
        run_here(OWN | {"corpus.source": str(corpus)}, tmp_path)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(training, "highest", False) for training in (True, False)}


def give_bfloat16(monkeypatch, has_it):
    monkeypatch.setattr("agpt_core.models.pytorch.model.has_bfloat16", lambda _: has_it)
    monkeypatch.setattr("agpt_core.training.numba_engine.HAS_BFLOAT16", has_it)


@pytest.mark.parametrize(
    ("asked", "has_it", "had"),
    [("float32", True, "float32"), ("mixed", False, "float32"), ("mixed", True, "bfloat16")],
)
def test_only_training_is_mixed(corpus, tmp_path, monkeypatch, asked, has_it, had):
    seen = {}
    register(lambda self, x: seen.update({(self.training, self.head(x).dtype): True}))
    give_bfloat16(monkeypatch, has_it)
    run = run_here(OWN | {"corpus.source": str(corpus), "train.precision": asked}, tmp_path)
    assert run.metrics.precision == had
    lowered = [key for key in seen if key[1] != torch.float32]
    assert lowered == [(True, torch.bfloat16)] * (had == "bfloat16")


@pytest.mark.parametrize("had_it", [False, True])
@pytest.mark.parametrize("engine", ["numba", "torch"])
def test_a_runs_precision_holds_across_a_resume(tiny, tmp_path, monkeypatch, engine, had_it):
    settings = tiny | {"train.engine": engine, "train.precision": "mixed"}
    settings |= {"train.steps": 4, "train.further": 2}
    give_bfloat16(monkeypatch, had_it)
    whole = run_here(settings, tmp_path / "whole")

    def stop(self, trainer, _):
        self.checkpoint.save(trainer.state())
        raise Stopped

    with monkeypatch.context() as patched, pytest.raises(Stopped):
        patched.setattr(Checkpointer, "after_steps", stop)
        run_here(settings, tmp_path / "moved")
    give_bfloat16(monkeypatch, not had_it)
    if had_it:
        with pytest.raises(InputError, match="began in bfloat16, which this device does not have"):
            run_here(settings, tmp_path / "moved")
        give_bfloat16(monkeypatch, True)
    assert run_here(settings, tmp_path / "moved").metrics.precision == whole.metrics.precision
    assert weights(tmp_path / "moved") == weights(tmp_path / "whole")


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"
OLD_CARD = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize(
    ("failing", "error", "said"),
    [
        ("torch.cuda.init", OLD_DRIVER, r"built for CUDA 13\.0.*too old \(found version 12040\)"),
        ("torch.ones", OLD_CARD, r"no kernels for the GTX 1080, of compute capability 6\.1"),
    ],
)
def test_a_gpu_that_this_pytorch_cannot_use_is_explained(monkeypatch, failing, error, said):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    answers = {"device_count": 1, "get_device_name": "GTX 1080", "get_device_capability": (6, 1)}
    for name in ("init", "set_device", *answers):
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answers.get(name)))
    monkeypatch.setattr(failing, Mock(side_effect=RuntimeError(error)))
    with pytest.raises(InputError, match=said):
        open_device("cuda")
