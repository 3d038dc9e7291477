"""A researcher's own module: its keys, its checks, its errors and its checkpoints."""

import functools
import random
import re
import runpy

import numpy as np
import pytest

from tests.support.pytorch import DEVICES, needs_cuda, torch

# isort: split
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from torch import nn

from agpt_core.base.errors import InputError, RunError
from agpt_core.models.checkpoint import Checkpoint, Description, read_checkpoint
from agpt_core.models.kinds import MODELS
from agpt_core.models.pytorch.pretrained import loads_values
from agpt_core.plugins import torch_model
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from tests.support import ROOT, encode, prose, random_windows, run_here
from tests.support.scoring import logits_of

TOKENS, TOKENIZER = encode(prose(20_000))
SIZE = TOKENIZER.size


def make(module_class, device="cpu", size=SIZE, **keys):
    if module_class.__name__ not in MODELS:
        torch_model(module_class.__name__)(module_class)
    kind = MODELS[module_class.__name__]
    return kind.load()(kind.options(seq_len=16, **keys), size, device)


class Bigram(nn.Module):
    """Each position reads its own token."""

    def __init__(self, vocab_size: int, width: int = 12):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.layer = self.make_layer(width)
        self.head = nn.Linear(width, vocab_size)

    def make_layer(self, width):
        return nn.Linear(width, width)

    def mix(self, x):
        return self.layer(x)

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)))


def variant(mix=Bigram.mix, layer=Bigram.make_layer, **more):
    return type("Variant", (Bigram,), {"mix": mix, "make_layer": layer, **more})


def attend(x, causal):
    return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal)


def zeroed(self, width):
    layer = nn.Linear(width, width)
    nn.init.zeros_(layer.weight)
    return layer


def pooled_in_fours(self, x):
    block = torch.arange(x.shape[1]) // 4
    return (block[:, None] >= block).float() @ x


def remembering(self, x):
    self.last = x.mean() + getattr(self, "last", 0)
    return x + self.last


def test_arguments_become_keys():
    class Keyed(Bigram):
        def __init__(self, vocab_size, depth: int, seq_len=32, rate=0.5, kind_of=nn.ReLU, **more):
            super().__init__(vocab_size)
            self.given = depth, seq_len, rate, kind_of

    assert make(Keyed, depth=3, rate=1).module.given == (3, 16, 1.0, nn.ReLU)
    options = MODELS["Keyed"].options
    assert options(depth=1).fixed() == {"seq_len": 32, "depth": 1, "rate": 0.5}
    assert options(depth=1).weight_count(10) == 10 * 12 + 13 * 12 + 13 * 10
    for wrong in ({}, {"depth": "deep"}, {"depth": 1, "seq_len": 0}, {"depth": 1, "typo": 1}):
        with pytest.raises(ValidationError):
            options(**wrong)


@pytest.mark.parametrize(
    ("constructor", "message"),
    [
        (lambda self, width=3: None, "takes no vocab_size"),
        (lambda self, vocab_size, init="a": None, "argument init cannot be a key"),
    ],
)
def test_a_signature_that_cannot_work_is_refused(constructor, message):
    with pytest.raises(InputError, match=message):
        torch_model("odd")(type("Odd", (nn.Module,), {"__init__": constructor}))


REFUSED = {
    "unmasked attention": (variant(lambda _, x: attend(x, False)), "sees the future: "),
    "behind a layer of zeros": (
        variant(lambda self, x: x + self.layer(attend(x, False)), zeroed),
        "sees the future",
    ),
    "masked in scoring only": (
        variant(lambda self, x: attend(x, not self.training)),
        "sees the future in training",
    ),
    "one step ahead": (variant(lambda _, x: x + 0.01 * x.roll(-1, 1)), "sees the future"),
    "within blocks": (variant(pooled_in_fours), "sees the future"),
    "bidirectional": (
        variant(
            lambda self, x: self.layer(x)[0],
            lambda _, width: nn.GRU(width, width // 2, batch_first=True, bidirectional=True),
        ),
        "sees the future",
    ),
    "along the batch": (
        variant(lambda self, x: self.layer(x)[0], lambda _, width: nn.GRU(width, width)),
        "batch_first=True",
    ),
    "stateful": (variant(remembering), "Keep no state"),
    "last position only": (variant(lambda _, x: x[:, -1]), rf"returns \[3, {SIZE}\] for tokens"),
    "a tuple": (variant(forward=lambda self, tokens: (tokens, None)), "returns a tuple"),
    "not finite": (variant(lambda _, x: x / 0), "not finite"),
    "a random tensor that is not kept": (
        variant(lambda self, x: x @ self.layer, lambda _, width: torch.randn(width, width)),
        "state_dict lacks",
    ),
    "doubles": (variant(layer=lambda _, width: nn.Linear(width, width).double()), "float64"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_module_that_would_mislead_is_refused(fault):
    module_class, message = REFUSED[fault]
    with pytest.raises(InputError, match=message):
        make(module_class)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_layer_drop_from_a_modules_own_generator_is_no_leak(rate):
    for seed in range(12):
        rng = random.Random(seed)

        def mix(self, x, rng=rng):
            return x if self.training and rng.random() < rate else x + self.layer(x)

        assert make(variant(mix)).parameter_count


class Masked(Bigram):
    """With all that a checkpoint might trip over: minus infinity, a scalar, a tied weight."""

    def __init__(self, vocab_size, seq_len):
        super().__init__(vocab_size)
        self.layer = nn.TransformerEncoderLayer(12, 2, 24, dropout=0.2, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(seq_len))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Linear(2, 2)
        self.head.weight = self.embed.weight

    def mix(self, x):
        length = x.shape[1]
        return self.scale * self.layer(x, self.mask[:length, :length], is_causal=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_sound_module_trains_and_comes_back_from_its_checkpoint(tmp_path, device):
    model = make(Masked, device)
    losses = Trainer(model, TOKENS, TrainOptions(steps=30), 0).run()
    assert losses[-1] < losses[0] - 0.5
    keys = {"kind": "Masked", "seq_len": 16}
    Checkpoint(Description(model=keys, vocab_size=SIZE), model.tensors()).save(tmp_path / "a")
    windows = random_windows(2, 9, SIZE)
    opened = read_checkpoint(tmp_path / "a").model()
    np.testing.assert_allclose(
        logits_of(opened, windows, 9), logits_of(model, windows, 9), atol=2e-3
    )


def test_the_seed_decides_the_first_weights():
    model = make(Bigram)
    drawn = []
    for seed in (1, 2, 1):
        model.initialize(seed, "scaled")
        drawn.append(model.tensors()["layer.weight"].tobytes())
    assert drawn[0] == drawn[2] != drawn[1]


def test_the_seed_decides_what_a_module_draws_in_python():
    noisy = variant(lambda self, x: x * (1 + self.training * (random.random() + np.random.rand())))
    results = []
    for _ in range(2):
        model = make(noisy)
        random.seed()
        np.random.seed()
        results.append(Trainer(model, TOKENS, TrainOptions(steps=3), 0).run())
    assert results[0] == results[1]


def test_muon_takes_the_hidden_matrices_alone():
    model = make(Bigram, width=SIZE)
    names = {parameter: name for name, parameter in model.module.named_parameters()}
    assert {how: [names[p] for p in group] for how, group in model.param_groups().items()} == {
        "hidden": ["layer.weight"],
        "table": ["embed.weight", "head.weight"],
        "vector": ["layer.bias", "head.bias"],
    }


def test_a_modules_vocabulary_grows():
    old = make(Bigram)
    new = make(Bigram, size=SIZE + 2)
    old.initialize(5, "scaled")
    about = Description(model={"kind": "Bigram"}, vocab_size=SIZE)
    Checkpoint(about, old.tensors()).load_into(new)
    windows = random_windows(2, 9, SIZE)
    np.testing.assert_allclose(
        logits_of(new, windows, 9)[..., :SIZE], logits_of(old, windows, 9), atol=1e-6
    )


def test_an_error_names_the_modules_own_file_and_line():
    def wrong_width(self, x):
        return self.layer(x[..., 1:] if len(x) == 8 else x)

    line = wrong_width.__code__.co_firstlineno + 1
    model = make(variant(wrong_width))
    with pytest.raises(RunError, match=rf"test_torch_plugins\.py, line {line}: RuntimeError: mat"):
        Trainer(model, TOKENS, TrainOptions(batch_size=8), 0).advance()
    with pytest.raises(InputError, match=r"test_torch_plugins\.py, line \d+: RuntimeError"):
        make(Bigram, width=-1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("file", "name"), [("lstm", "lstm"), ("token_shift", "token-shift")])
def test_the_examples_learn(file, name, device):
    runpy.run_path(str(ROOT / "docs" / "examples" / f"{file}.py"))
    kind = MODELS[name]
    model = kind.load()(kind.options(seq_len=16, d_model=16), SIZE, device)
    assert not model.is_pretrained()
    trainer = Trainer(model, TOKENS, TrainOptions(steps=30), 0)
    losses = trainer.run()
    assert losses[-1] < losses[0] - 0.4
    assert (trainer.engine.step_mode, trainer.engine.precision) == ("eager", "float32")


def test_the_manuals_module_runs(corpus, tmp_path):
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {"__name__": "gru"})
    keys = {"model.kind": "gru", "model.d_model": 8, "model.seq_len": 16, "train.steps": 20}
    metrics = run_here({"corpus.source": str(corpus), **keys}, tmp_path).metrics
    assert metrics.parameters == (8 + 9) * metrics.vocab_size + 3 * 2 * 9 * 8
    assert metrics.ppl < metrics.vocab_size / 1.5


def _from_safetensors(path):
    save_file({"weight": torch.load(path)}, path.with_suffix(".safetensors"))
    return lambda: load_file(path.with_suffix(".safetensors"))["weight"]


SOURCES = {
    "torch.load": (True, lambda path: lambda: torch.load(path)),
    "safetensors": (True, _from_safetensors),
    "global": (True, lambda path: torch.load(path).clone),
    "noisy": (True, lambda path: lambda: torch.load(path) + 0.01 * torch.randn(12, 12)),
    "list": (True, lambda path: functools.partial(torch.tensor, torch.load(path).tolist())),
    "sinusoid": (False, lambda _: lambda: torch.arange(144.0).reshape(12, 12).sin()),
    "numpy draw": (False, lambda _: lambda: torch.from_numpy(np.random.rand(12, 12))),
    "numpy mask": (False, lambda _: lambda: torch.from_numpy(np.tri(12))),
    "orthogonal": (False, lambda _: lambda: nn.init.orthogonal_(torch.empty(12, 12))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_module_that_loads_weights_is_never_unseen(corpus, tmp_path, source):
    is_pretrained, reader = SOURCES[source]
    torch.save(torch.randn(12, 12), tmp_path / "weights.pt")
    read = reader(tmp_path / "weights.pt")

    class Started(Bigram):
        def make_layer(self, width):
            layer = nn.Linear(width, width)
            layer.load_state_dict({"weight": read()}, strict=False)
            return layer

    Started.__name__ = "Started" + re.sub(r"\W", "", source)
    assert make(Started).is_pretrained() == is_pretrained
    if source in ("torch.load", "sinusoid"):
        keys = {"model.kind": Started.__name__, "model.seq_len": 16, "train.steps": 2}
        metrics = run_here({"corpus.source": str(corpus), **keys}, tmp_path).metrics
        assert metrics.seen == ("unknown" if is_pretrained else "unseen")
        saved = read_checkpoint(tmp_path / "model.safetensors").description
        assert saved.provenance.complete != is_pretrained


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.asarray, np.from_dlpack])
def test_weights_that_are_written_through_numpy_count_as_loaded(view):
    def loads(edit):
        def build_and_run(seed):
            torch.manual_seed(seed)
            layer = nn.Linear(12, 12)
            edit(layer.weight.data)
            layer(torch.ones(12))

        return loads_values(build_and_run)

    def computed_after_a_look(weight):
        view(weight).std()
        weight.copy_(torch.arange(144.0).reshape(12, 12).sin())

    rng = np.random.default_rng(0)
    stored = rng.normal(size=(12, 12))
    assert loads(lambda weight: np.copyto(view(weight), stored))
    assert loads(lambda weight: np.copyto(view(weight[2:])[:8], stored[:8]))
    assert not loads(lambda weight: np.copyto(view(weight), rng.normal(size=(12, 12))))
    assert not loads(lambda weight: view(weight).fill(0))
    assert not loads(computed_after_a_look)


@pytest.mark.parametrize("way", ["from_numpy", "lent", "filled later"])
def test_loaded_rows_among_drawn_ones_count_as_loaded(way):
    """The usual way to use GloVe's vectors, which lack some words."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3000, 50))

    def loads(known, draw=rng.normal):
        def build_and_run(seed):
            table = draw(size=vectors.shape).astype(np.float32)
            table[known] = vectors[known]
            if way == "lent":
                weight = torch.randn(vectors.shape)
                weight.numpy()[:] = table
            else:
                memory = table if way == "from_numpy" else np.zeros_like(table)
                weight = nn.Parameter(torch.from_numpy(memory))
                memory[:] = table
            weight.sum()

        return loads_values(build_and_run)

    assert loads(np.arange(0, 3000, 20))
    assert not loads([])
    assert not loads([], functools.partial(rng.choice, [-1, 0, 1], p=[0.01, 0.98, 0.01]))


def test_a_teacher_that_is_read_only_in_training_counts_as_loaded_weights():
    teacher = nn.Linear(12, 12)

    class Distilled(Bigram):
        def mix(self, x):
            return x + teacher(x) if self.training else x

    class NeedsLongWindows(Bigram):
        def mix(self, x):
            return x + 0 * x[0, 2] if self.training else x

    assert make(Distilled).is_pretrained()
    assert not make(NeedsLongWindows).is_pretrained()


def waiting(self, x):
    torch.cuda.synchronize()
    return nn.functional.dropout(x, 0.1, self.training)


UNCAPTURABLE = {
    "reads a value back": lambda _, x: x if x.sum().item() < 1e9 else -x,
    "makes a tensor on the host": lambda _, x: x * torch.ones(12).to(x.device),
    "fails only in the capture": waiting,
}


@needs_cuda
@pytest.mark.parametrize("habit", UNCAPTURABLE)
def test_a_module_that_cannot_be_captured_still_trains(habit):
    options = TrainOptions(steps=30, cuda_graph=True)
    trainer = Trainer(make(variant(UNCAPTURABLE[habit]), "cuda"), TOKENS, options, 0)
    losses = trainer.run()
    assert losses[-1] < losses[0] - 0.4
    assert trainer.engine.step_mode == "eager"
