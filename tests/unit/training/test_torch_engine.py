"""The built-in transformer on the torch engine, against the numba one."""

import numpy as np
import pytest

from tests.support.pytorch import DEVICES, needs_cuda, torch

# isort: split
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.checkpoint import Checkpoint, Description, read_checkpoint
from agpt_core.models.generation import generate
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.pytorch.devices import open_device
from agpt_core.models.pytorch.model import to_module
from agpt_core.models.pytorch.transformer import TorchTransformer, as_stored
from agpt_core.models.transformer import Transformer
from agpt_core.nn.batch import Batch
from agpt_core.text.tokenizers import CharTokenizer
from agpt_core.training.options import RECIPES, TrainOptions, device_defaults
from agpt_core.training.pytorch.engine import TorchEngine
from agpt_core.training.trainer import Trainer
from tests.support import encode, prose
from tests.support.oracles import twins
from tests.support.scoring import logits_of, nll_of

TOKENS, TOKENIZER = encode(prose(20_000))
SIZE = TOKENIZER.size
SWITCHES = [
    {},
    {"d_model": 15, "n_heads": 3},
    {"norm": "rms"},
    {"mlp": "relu2"},
    {"mlp": "gelu"},
    {"mlp": "swiglu"},
    {"mlp_ratio": 1.5},
    {"bias": False},
    {"tied": True},
    {"norm": "rms", "mlp": "swiglu", "bias": False, "tied": True},
    {"prior": 4},
    {"recent": 500, "tied": True},
    {"prior": 3, "recent": 500, "contexts": "rich", "bias": False},
]


def both(device="cpu", **keys):
    options = TransformerOptions(**{"d_model": 32, "seq_len": 24} | keys)
    models = Transformer(options, SIZE), TorchTransformer(options, SIZE, device)
    for model in models:
        model.set_token_bytes(TOKENIZER.pieces)
        model.build(TOKENS, Workspace())
        model.initialize(3, "scaled")
    return models


def make_trainer(device="cpu", validate=None, **options):
    defaults = {"steps": 20, "dropout": 0.1} | device_defaults("transformer", device)
    settings = TrainOptions(**defaults | options)
    return Trainer(both(device)[1], TOKENS, settings, 7, validate=validate)


def bits(model):
    return {name: tensor.tobytes() for name, tensor in model.tensors().items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_the_engines_agree_on_logits_and_gradients(switches, device):
    ours, theirs = both(device, **switches)
    assert bits(theirs) == bits(ours)
    assert theirs.parameter_count == ours.parameter_count
    twins.randomize(ours)
    theirs.load(ours.tensors())
    batch = Batch(ours.read(TOKENS, training=True), np.array([0, 700, 19_000]), 24)
    windows = batch.windows()
    np.testing.assert_allclose(
        theirs.batch_logits(batch, 9), ours.batch_logits(batch, 9), atol=1e-3
    )
    with torch.no_grad():  # given tokens alone, the module reads each window as a text of its own
        alone = theirs.module(torch.tensor(batch.inputs().astype(int), device=device)).cpu()
    for found, window in zip(alone, batch.inputs(), strict=True):
        np.testing.assert_allclose(found, logits_of(ours, window[None], 24)[0], atol=1e-3)
    gradients = ours.parameters.views(np.zeros_like(ours.parameters.flat))
    ours.gradient(batch, gradients, 1 / 72)
    tokens = torch.tensor(windows.astype(int), device=device)
    extras = [torch.tensor(array, device=device) for array in theirs.extras(batch)]
    logits = theirs.module(tokens[:, :-1], *extras)
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]).backward()
    for name, parameter in theirs.module.stored_parameters().items():
        difference = as_stored(name, parameter.grad).cpu().numpy() - gradients[name]
        assert np.linalg.norm(difference) < 1e-3 * np.linalg.norm(gradients[name]), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"optimizer": "muon"}, {}),
        ({"optimizer": "adamw", "beta1": 0.5, "schedule": "wsd"}, {}),
        ({"optimizer": "adam"}, {}),
        ({"optimizer": "muon", "accumulate": 2}, {"prior": 4, "recent": 500}),
    ],
)
def test_the_engines_take_the_same_steps(keys, counts, device):
    ours, theirs = both(device, mlp="gelu", bias=False, **counts)
    options = TrainOptions(steps=12, lr=0.005, warmup=0.2, weight_decay=3, **keys)
    trainer = Trainer(ours, TOKENS, options, 7)
    expected = [trainer.advance()[0][:4] for _ in range(12)]
    torch_trainer = Trainer(theirs, TOKENS, options, 7)
    found = []
    while not torch_trainer.done:
        found += [step[:4] for step in torch_trainer.advance()]
    tolerance = 1e-3 if torch_trainer.engine.precision == "float32" else 0.1
    np.testing.assert_allclose(np.array(found), np.array(expected), rtol=tolerance)
    for name, weight in theirs.tensors().items():
        difference = weight - ours.tensors()[name]
        assert np.linalg.norm(difference) < tolerance * np.linalg.norm(weight), name


def test_a_step_in_bfloat16_is_near_the_exact_one(monkeypatch):
    exact = make_trainer(steps=8, lr=0.005, dropout=0)
    monkeypatch.setattr(TorchTransformer, "has_bfloat16", lambda _: True)
    rounded = make_trainer(steps=8, lr=0.005, dropout=0, precision="mixed")
    assert (exact.engine.precision, rounded.engine.precision) == ("float32", "bfloat16")
    for _ in range(8):
        np.testing.assert_allclose(rounded.advance()[0][:4], exact.advance()[0][:4], rtol=0.03)


def test_the_form_that_is_compiled_gives_the_same_logits(monkeypatch):
    model = both()[1]
    expected = logits_of(model, TOKENS[None, :24], 24)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    np.testing.assert_allclose(logits_of(model, TOKENS[None, :24], 24), expected, atol=1e-5)


def test_training_follows_the_original_trainer(reference, corpora):
    text = (corpora / "tinyshakespeare.txt").read_text(encoding="utf-8")
    checkpoint = read_checkpoint(reference / "init.model")
    model = TorchTransformer(checkpoint.options(), 65)
    checkpoint.load_into(model)
    options = TrainOptions(**RECIPES["published"] | {"steps": 300})
    losses = Trainer(model, CharTokenizer(text).encode(text), options, 0).run()
    np.testing.assert_allclose(losses, np.loadtxt(reference / "init-losses.txt"), rtol=0, atol=2e-3)


def test_a_restored_trainer_ends_on_the_same_bits():
    def start():
        scores = iter([3.0, 2.0, 2.5, 2.6, 2.7, 2.8, 2.9, 3.0, 3.1, 3.2])
        return make_trainer(validate=lambda: next(scores), patience=20)

    whole = start()
    losses = whole.run()
    first = start()
    begun = [first.advance()[0].loss for _ in range(7)]
    second = make_trainer(validate=first.early_stopping.validate, patience=20)
    second.model.load(first.model.tensors())
    second.restore(first.state())
    assert begun + second.run() == losses
    assert bits(second.model) == bits(whole.model)
    assert second.early_stopping.best_step == 4
    assert make_trainer(dropout=0).run()[0] != losses[0]


@pytest.mark.parametrize("device", DEVICES)
def test_early_stopping_keeps_the_best_weights(device):
    scores = iter([3.0, 2.0, 2.5, 2.1, 0.1])
    kept = []

    def validate():
        kept.append(bits(stopping.model))
        return next(scores)

    stopping = make_trainer(device, validate, steps=50, patience=2)
    stopping.run()
    assert (stopping.step, stopping.early_stopping.best_step) == (20, 10)
    assert bits(stopping.model) == kept[1] != kept[3]


@pytest.mark.parametrize("device", DEVICES)
def test_a_non_finite_loss_is_an_error(device):
    with pytest.raises(RunError, match="non-finite at step 2"):
        make_trainer(device, lr=1e30).run()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("counts", [{}, {"prior": 4, "recent": 500}], ids=str)
def test_a_checkpoint_of_one_engine_opens_in_the_other(tmp_path, counts, device):
    _, model = both(device, **counts)
    Trainer(model, TOKENS, TrainOptions(steps=20, dropout=0.1), 0).run()
    keys = {"kind": "transformer", **model.options.model_dump()}
    Checkpoint(Description(model=keys, vocab_size=SIZE), model.tensors()).save(tmp_path / "a")
    checkpoint = read_checkpoint(tmp_path / "a")
    opened = checkpoint.model()
    assert isinstance(opened, Transformer)
    np.testing.assert_allclose(
        token_losses(model, TOKENS, range(5, 3000), SIZE, threads=2),
        token_losses(opened, TOKENS, range(5, 3000), SIZE),
        atol=1e-4,
    )
    assert list(generate(model, TOKENIZER, tokens=30)) == list(generate(opened, TOKENIZER, "", 30))
    with torch.no_grad():
        logits = to_module(checkpoint)(torch.tensor(TOKENS[None, :24].astype(int)))
    np.testing.assert_allclose(logits, logits_of(opened, TOKENS[None, :24], 24), atol=1e-4)


def test_the_marker_takes_no_probability_from_real_text():
    windows = np.array([[0, 1, last] for last in range(SIZE - 1)], np.uint16)
    assert np.exp(-nll_of(both()[1], windows, 1, SIZE - 1)).sum() == pytest.approx(1)


def test_tokens_past_32767_reach_the_model_unchanged():
    options = TransformerOptions(d_model=4, n_layers=1, seq_len=4)
    tokens = np.arange(39_950, 40_000, dtype=np.uint16)
    losses = []
    for model_class in (Transformer, TorchTransformer):
        model = model_class(options, 40_000)
        model.initialize(0, "published")
        losses += Trainer(model, tokens, TrainOptions(steps=1), 0).run()
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_missing_device_is_named():
    with pytest.raises(InputError, match=r"cuda:99.*(train\.device = cpu|Choose from: cuda:0)"):
        open_device("cuda:99")


@pytest.mark.parametrize("device", DEVICES[:2])
def test_running_out_of_memory_says_what_to_lower(device):
    hungry = make_trainer(device)
    hungry.model.module.register_forward_hook(lambda *_: torch.empty(2**50, device=device))
    with pytest.raises(RunError, match=rf"out of memory on {device}.*Lower train\.batch_size"):
        hungry.advance()


class Operations(TorchDispatchMode):
    """Lists what a CUDA graph would hold: each operation, with its constant arguments."""

    def __init__(self):
        super().__init__()
        self.listed = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        leaves = tree_leaves((arguments, options))
        constants = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        self.listed.append((operation, constants))
        return operation(*arguments, **(options or {}))


def test_a_step_has_what_a_graph_needs(monkeypatch):
    """It never waits for a value, and all that changes from step to step comes in tensors."""
    monkeypatch.setattr(TorchTransformer, "has_bfloat16", lambda _: True)
    stepping = make_trainer(warmup=0.5, precision="mixed")
    steps = []
    for _ in range(2):
        with Operations() as operations:
            stepping.advance()
        steps.append(operations.listed)
    assert len(steps[0]) > 100
    assert steps[0] == steps[1]
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    waits = {operation for operation, _ in steps[0] if waiting.intersection(operation.tags)}
    assert waits == {torch.ops.aten.index.Tensor}  # which waits only for a mask, and has none


def test_a_graphs_spare_room_for_followers_changes_nothing():
    numba_model, model = both(prior=3, recent=500, contexts="rich")
    twins.randomize(numba_model)
    model.load(numba_model.tensors())
    batch = Batch(model.read(TOKENS, training=True), np.array([700, 19_000]), 24)
    tokens = torch.tensor(batch.inputs().astype(int))
    summary, roots, *followers = map(torch.tensor, model.extras(batch))
    padded = [torch.nn.functional.pad(tensor, (0, 0, 0, 50)) for tensor in followers]
    expected = model.module(tokens, summary, roots, *followers)
    assert torch.equal(model.module(tokens, summary, roots, *padded), expected)


@needs_cuda
def test_a_replayed_step_is_the_step_itself():
    replayed = make_trainer("cuda", steps=30, dropout=0)
    stepwise = make_trainer("cuda", steps=30, dropout=0, cuda_graph=False)
    np.testing.assert_allclose(replayed.run(), stepwise.run(), atol=5e-3)
    assert replayed.engine.step_mode == "CUDA graph"
    assert stepwise.engine.step_mode == "eager"
    assert replayed.engine.precision == "bfloat16"
    assert replayed.engine.device_memory_mb() > 0


@needs_cuda
def test_each_replay_draws_new_dropout():
    one_window = TOKENS[:25]
    options = TrainOptions(steps=12, batch_size=1, lr=1e-12, dropout=0.3, cuda_graph=True)
    losses = Trainer(both("cuda")[1], one_window, options, 0).run()
    assert len(set(losses)) == 12


@needs_cuda
def test_a_long_run_is_compiled(monkeypatch):
    expected = make_trainer("cuda", dropout=0).run()
    monkeypatch.setattr(TorchEngine, "flops_worth_compiling", 0)
    compiled = make_trainer("cuda", dropout=0)
    np.testing.assert_allclose(compiled.run(), expected, atol=0.05)
    assert compiled.engine.step_mode == "CUDA graph, compiled"
