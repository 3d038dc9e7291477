"""Users' optimizers, schedules, extra losses and curves, against plain PyTorch loops."""

import copy
import functools
import itertools
import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest

from tests.support.pytorch import torch

# isort: split
import agpt_core
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import json_array, json_value
from agpt_core.experiment.config import resolve
from agpt_core.experiment.plan import Overrides, make_plan, without_recipe_defaults
from agpt_core.experiment.plugins import use_plugins
from agpt_core.experiment.presets import Preset, load_preset
from agpt_core.plugins import optimizer, schedule, torch_model
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.runs.extension import add_steps
from agpt_core.training.engine import make_model
from agpt_core.training.options import OPTIMIZERS
from agpt_core.training.trainer import Trainer
from tests.support import ROOT, encode, prose, queue, run_here, until, weights

TOKENS, TOKENIZER = encode(prose(20_000))
EXAMPLES = [str(ROOT / f"docs/examples/{name}.py") for name in ("lion", "step_decay", "z_loss")]
ALL_THREE = {
    "model.kind": "z-loss",
    "model.seq_len": 16,
    "model.z": 0.01,
    "train.optimizer": "lion",
    "train.decay": 0.5,
    "train.lr": 0.002,
    "train.schedule": "steps",
    "train.drop": 0.25,
}
SMALL = {"model.d_model": 16, "model.n_layers": 1, "model.seq_len": 16}


def trainer_for(settings):
    config = resolve({"train.steps": 10, "train.warmup": 0} | settings)
    model = make_model(config.kind, config.model, TOKENIZER.size, config.train)
    model.initialize(0, "scaled")
    return Trainer(model, TOKENS, config.train, seed=0)


def bits(model):
    return {name: tensor.tobytes() for name, tensor in model.tensors().items()}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_examples_give_the_losses_of_a_plain_loop(accumulate):
    for path in EXAMPLES:
        assert len(Path(path).read_text(encoding="utf-8").splitlines()) < 30
    use_plugins(EXAMPLES)
    trainer = trainer_for(ALL_THREE | {"train.accumulate": accumulate})
    module = copy.deepcopy(trainer.model.module).train()
    lion = OPTIMIZERS["lion"].fixed["_make"](module.parameters(), 0.002, decay=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(lion, lambda step: 1 if step < 8 else 0.25)
    for step in range(10):
        expected = np.zeros(3)
        for windows in torch.tensor(trainer.batches[step].windows().astype(int)).split(8):
            logits, extra = module(windows[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
            ((loss + extra["z"]) / accumulate).backward()
            expected += np.array([loss.item(), extra["z"].item(), logits.max().item()]) / accumulate
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        lion.step()
        lion.zero_grad()
        scheduler.step()
        (taken,) = trainer.advance()
        found = [taken.loss, taken.curves["z"], taken.curves["max_logit"], taken.gradient_norm]
        np.testing.assert_allclose(found, [*expected, norm], rtol=1e-5)


class Awkward(torch.optim.Optimizer):
    """State in every place and type that `load_state_dict` alone would spoil or miss."""

    calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["scale"] = 0.9 * group.get("scale", 1.0)
            for p in group["params"]:
                state = self.state[p]
                state["m"] = state.get("m", 0) + p.grad.bfloat16()
                state["past"] = (*state.get("past", ())[-1:], p.grad.double().mean())
                state["mode"] = "on" if state.get("mode", "on") == "on" else "off"
                state["least"] = torch.tensor(torch.inf)
                noise = 1e-3 * torch.randn_like(p) + sum(state["past"]) + (state["mode"] == "off")
                p -= group["lr"] * group["scale"] * (state["m"] + noise) / self.calls


class Noise:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)
        self.sizes = deque(maxlen=3)
        self.dtype = torch.float32

    def like(self, p):
        self.sizes.append(np.float32(p.grad.norm()))
        return float(sum(self.sizes)) * torch.rand(p.shape, generator=self.generator)


class Lookahead(torch.optim.Optimizer):
    """It shares its groups with an optimizer that it wraps, and has views and helpers."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.Adam(parameters, lr)
        self.param_groups = self.inner.param_groups
        self.flat = torch.cat([p.detach().flatten() for p in parameters])
        self.slow = dict(zip(parameters, self.flat.split([p.numel() for p in parameters])))  # noqa: B905
        self.fast = {p: p.detach().view(-1) for p in parameters}
        self.counts = np.zeros(1)
        self.noise = Noise()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.counts += 1
        self.flat.mul_(0.99)
        for p, slow in self.slow.items() if self.counts[0] % 3 == 0 else ():
            self.fast[p].copy_(slow.lerp_(self.fast[p], 0.5))
            p += 1e-3 * self.noise.like(p)


class Scale:
    calls = 0

    def __call__(self):
        self.calls += 1
        return 1 / self.calls


class Collector(torch.optim.SGD):
    """It needs each container's own type, a callable helper's state, and parameters' ids."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.counts, self.order, self.seen = Counter(), OrderedDict(), set()
        self.ids = frozenset(map(id, parameters))
        self.scale = Scale()

    def step(self):
        self.counts["steps"] += 1
        self.order[self.counts.total() % 3] = None
        self.order.move_to_end(1)
        self.seen.add(self.param_groups[0]["params"][self.counts["steps"]])
        known = sum(id(p) in self.ids for p in self.seen)
        self.param_groups[0]["weight_decay"] = self.scale() * known + next(iter(self.order))
        super().step()


class Flat(torch.optim.Optimizer):
    """Its first step makes the parameters views of one vector."""

    vector = None

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        if self.vector is None:
            self.vector = torch.nn.utils.parameters_to_vector(group["params"])
            torch.nn.utils.vector_to_parameters(self.vector, group["params"])
        self.vector -= group["lr"] * torch.cat([p.grad.flatten() for p in group["params"]])


class Shrinker(Scale):
    @torch.no_grad()
    def __call__(self, made, *_):
        made.param_groups[0]["params"][0].mul_(1 - 0.1 * super().__call__())


class Indirect(torch.optim.Optimizer):
    """Its state is on the parameters, and behind bound methods, a partial and a hook."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.draws = [
            random.Random(1).random,
            np.random.default_rng(1).random,
            Scale().__call__,
            functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(1)),
        ]
        self.register_step_post_hook(Shrinker())
        self._optimizer_steps = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self._optimizer_steps += 1
        for p in group["params"]:
            p.momentum = 0.9**self._optimizer_steps * getattr(p, "momentum", 0) + p.grad
            p.data = p - group["lr"] * sum(draw() for draw in self.draws) * p.momentum


OWN = ["awkward", "groups", "lookahead", "collector", "flat", "indirect"]
OF_TORCH = ["Adadelta", "Adafactor", "Adagrad", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", [*OWN, *OF_TORCH])
def test_an_optimizers_state_resumes_to_the_same_bits(name):
    if name in OF_TORCH:
        optimizer(name)(lambda parameters, lr: getattr(torch.optim, name)(parameters, lr))
    optimizer("lookahead")(lambda parameters, lr: Lookahead(parameters, lr))
    optimizer("collector")(lambda parameters, lr: Collector(parameters, lr))
    optimizer("awkward")(lambda parameters, lr: Awkward(parameters, {"lr": lr}))
    optimizer("flat")(lambda parameters, lr: Flat(parameters, {"lr": lr}))
    optimizer("indirect")(lambda parameters, lr: Indirect(parameters, lr))

    @optimizer("groups")
    def groups(parameters, lr):
        return torch.optim.AdamW(
            [{"params": parameters[3:], "lr": lr / 4}, {"params": parameters[:3]}], lr
        )

    whole, first, second = (trainer_for(SMALL | {"train.optimizer": name}) for _ in range(3))
    begun = [first.advance()[0].loss for _ in range(4)]
    second.model.load(first.model.tensors())
    second.restore(first.state())
    assert begun + second.run() == whole.run()
    assert bits(second.model) == bits(whole.model)
    rates = [group["lr"] for group in second.engine.optimizer.optimizer.param_groups]
    assert rates == pytest.approx([0.0005, 0.002] if name == "groups" else [0.002])


@pytest.mark.slow
def test_a_stopped_run_resumes_with_its_own_curves_and_trains_further(store, corpus):
    settings = ALL_THREE | {"corpus.source": str(corpus), "train.steps": 150, "train.batch_size": 2}
    whole, stopped = queue(store, settings, plugins=EXAMPLES) + queue(
        store, settings, plugins=EXAMPLES
    )
    until(lambda: store.run(stopped.id).stage in ("train", "eval"))
    control.resume(
        store, [r for r in control.wait(store, control.stop(store, [stopped])) if r.state != "done"]
    )
    whole, stopped = control.wait(store, [whole, stopped])
    assert weights(whole.folder) == weights(stopped.folder)
    for name in ("z", "max_logit"):
        one, other = (Curves(store, run.id).read()[name] for run in (whole, stopped))
        assert one["step"].tolist() == other["step"].tolist() == list(range(1, 151))
        assert one["value"].tolist() == other["value"].tolist()
    (further,) = control.wait(store, add_steps(store, [whole], 5))
    assert Curves(store, further.id).read()["z"]["step"].tolist() == list(range(1, 156))


def test_arguments_are_keys_that_can_be_swept_and_survive_a_rerun():
    @optimizer("sgd")
    def sgd(parameters, lr, momentum=0.9, weight_decay: float = 0.5):
        return torch.optim.SGD(parameters, lr, momentum=momentum, weight_decay=weight_decay)

    preset = Preset(name="test", settings={"train.optimizer": "sgd"})
    runs = make_plan(preset, Overrides(sweep={"train.momentum": [0, 0.5]})).runs
    found = [(r.point, r.config.train.weight_decay, r.config.train.engine) for r in runs]
    assert found == [({"train.momentum": m}, 0.5, "torch") for m in (0, 0.5)]
    plan = make_plan(preset, Overrides({"train.weight_decay": 0.1, "train.beta2": 0.5}))
    assert plan.notes == ["No run uses train.beta2."]
    assert make_plan(without_recipe_defaults(plan.preset)).runs[0].config.train.weight_decay == 0.1
    plan = make_plan(preset, Overrides({"train.weight_decay": 0.1}, {"train.optimizer": ["sgd"]}))
    assert make_plan(without_recipe_defaults(plan.preset)).runs[0].config.train.weight_decay == 0.1
    with pytest.raises(InputError, match=r"train\.momentum = high is impossible"):
        make_plan(preset, Overrides({"train.momentum": "high"}))


def test_the_example_preset_is_listed_without_running_its_plugins():
    preset = load_preset(str(ROOT / "docs/examples/training-step.toml"))
    assert len(make_plan(preset, run_plugins=False).runs) == 12
    assert "lion" not in OPTIMIZERS
    assert len(make_plan(preset).runs) == 12


def test_mistakes_in_an_optimizer_or_a_schedule_are_named():
    with pytest.raises(InputError, match="argument steps cannot be a key"):
        schedule("mine")(lambda progress, steps=3: 1)
    schedule("none")(lambda progress, size=1: None)
    with pytest.raises(RunError, match="'none' returns None at 0"):
        trainer_for(SMALL | {"train.schedule": "none"}).run()
    optimizer("list")(lambda parameters, lr, size=1: parameters)
    with pytest.raises(InputError, match="returns a list"):
        trainer_for(SMALL | {"train.optimizer": "list"})
    with pytest.raises(InputError, match=r"both take train\.size"):
        resolve({"train.optimizer": "list", "train.schedule": "none"})


def register_bigram(forward):
    @torch_model("bigram")
    class Bigram(torch.nn.Embedding):
        def __init__(self, vocab_size):
            super().__init__(vocab_size, vocab_size)

        def forward(self, tokens):
            return forward(super().forward(tokens))


def test_an_extra_loss_is_in_no_score_and_no_loss_curve(corpus, tmp_path):
    offset = [0.0]
    register_bigram(lambda logits: (logits, {"constant": torch.tensor(offset[0])}))
    settings = {"corpus.source": str(corpus), "model.kind": "bigram", "train.steps": 5}
    plain = run_here(settings, tmp_path / "a").metrics.nll, trainer_for(settings).run()
    offset[0] = 100.0
    assert (run_here(settings, tmp_path / "b").metrics.nll, trainer_for(settings).run()) == plain


def test_a_steps_logs_of_one_name_are_averaged_and_others_do_nothing():
    def forward(logits):
        agpt_core.log("mine", 1)
        agpt_core.log("mine", torch.tensor([2, 4]))
        return logits

    register_bigram(forward)
    trainer = trainer_for({"model.kind": "bigram"})
    agpt_core.log("mine", 100)
    assert trainer.advance()[0].curves == {"mine": 2}


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda logits: (logits, {"z": logits}), "'z' is no scalar"),
        (lambda logits: (logits, {"train": logits.mean()}), "'train' cannot name a curve"),
        (lambda logits: agpt_core.log("z", 1) or (logits, {"z": logits.mean()}), "names both"),
    ],
)
def test_a_bad_extra_loss_is_named(forward, message, corpus, tmp_path):
    register_bigram(forward)
    with pytest.raises(RunError, match=message):
        run_here({"corpus.source": str(corpus), "model.kind": "bigram"}, tmp_path / "run")


FAILING = """import torch
from agpt_core.plugins import optimizer, schedule
class Own(torch.optim.SGD):
    def step(self): 1 / 0
optimizer("own")(lambda parameters, lr: Own(parameters, lr))
@optimizer("closure")
def closure(parameters, lr): return torch.optim.LBFGS(parameters, lr)
schedule("late")(lambda progress: [1][int(2 * progress)])
"""


@pytest.mark.parametrize("kind", ["transformer", "z-loss"])
@pytest.mark.parametrize(
    ("key", "name", "said"),
    [
        ("train.optimizer", "own", "step.py, line 4: ZeroDivisionError"),
        ("train.optimizer", "closure", "The optimizer closure failed: TypeError"),
        ("train.schedule", "late", "step.py, line 8: IndexError"),
    ],
)
def test_a_failing_optimizer_or_schedule_is_not_blamed_on_the_model(
    corpus, tmp_path, kind, key, name, said
):
    (tmp_path / "step.py").write_text(FAILING, encoding="utf-8")
    settings = {"corpus.source": str(corpus), "model.kind": kind, "model.seq_len": 16, key: name}
    with pytest.raises(RunError) as raised:
        run_here(settings | {"train.steps": 8}, tmp_path / "run", plugins=["step.py", EXAMPLES[2]])
    assert raised.value.message.replace(str(tmp_path / "step.py"), "step.py").startswith(said)


@pytest.mark.parametrize("has_init", [False, True])
def test_timing_the_steps_of_a_time_budget_leaves_no_trace(has_init, corpus, tmp_path):
    @optimizer("rprop")
    def rprop(parameters, lr):
        assert lr > 0  # as many libraries' optimizers do
        return torch.optim.Rprop(parameters, lr, step_sizes=(0.01, 1))

    @torch_model("annealed")
    class Annealed(torch.nn.Embedding):
        def __init__(self, vocab_size):
            super().__init__(vocab_size, vocab_size)
            self.register_buffer("mean", torch.zeros(vocab_size))
            self.calls = 0

        def forward(self, tokens):
            logits = super().forward(tokens)
            if self.training:
                self.calls += 1
                self.mean.lerp_(logits.detach().mean((0, 1)), 0.1)
            return logits, {"z": (logits - self.mean).square().mean() / (1 + self.calls)}

    settings = {"corpus.source": str(corpus), "model.kind": "annealed", "train.optimizer": "rprop"}
    if has_init:
        run_here(settings | {"train.steps": 2}, tmp_path / "start")
        settings["model.init"] = str(tmp_path / "start" / "model.safetensors")
    steps = run_here(settings | {"train.seconds": 0.02}, tmp_path / "timed").metrics.steps
    run_here(settings | {"train.steps": steps}, tmp_path / "counted")
    assert weights(tmp_path / "timed") == weights(tmp_path / "counted")


def test_an_optimizers_random_generators_resume():
    class Noisy(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] *= sum(rng.random() for rng in self.generators)
            super().step()

    @optimizer("noisy")
    def noisy(parameters, lr):
        made = Noisy(parameters, lr)
        made.generators = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
        return made

    whole, first, second = (trainer_for(SMALL | {"train.optimizer": "noisy"}) for _ in range(3))
    begun = [first.advance()[0].loss for _ in range(4)]
    second.model.load(first.model.tensors())
    second.restore(first.state())
    assert begun + second.run() == whole.run()


UNSAVED = {
    "Linear": lambda _: torch.nn.Linear(2, 2),
    "StepLR": lambda made: torch.optim.lr_scheduler.StepLR(made, 3),
    "count": lambda _: [itertools.count()],
    "Slotted": lambda _: type("Slotted", (), {"__slots__": ("calls", "__dict__")})(),
    "Tally": lambda _: type("Tally", (dict,), {})(),
}


@pytest.mark.parametrize("kind", UNSAVED)
def test_an_optimizer_that_could_not_resume_is_refused_before_a_step(kind):
    @optimizer("holder")
    def holder(parameters, lr):
        made = torch.optim.SGD(parameters, lr)
        made.held = UNSAVED[kind](made)
        return made

    with pytest.raises(InputError, match=f"holds a {kind}, which no checkpoint can"):
        trainer_for(SMALL | {"train.optimizer": "holder"})


VIEWS = {
    "parameter": lambda p: p.detach().numpy(),
    "array": lambda _: [whole := np.zeros(4), whole[2:]],
    "tensor": lambda _: [whole := np.zeros(4), torch.from_numpy(whole)],
}


@pytest.mark.parametrize("of", VIEWS)
def test_a_numpy_view_that_would_resume_as_a_copy_is_refused(of):
    @optimizer("viewer")
    def viewer(parameters, lr):
        made = torch.optim.SGD(parameters, lr)
        made.held = VIEWS[of](parameters[0])
        return made

    with pytest.raises(InputError, match="holds a numpy view"):
        trainer_for(SMALL | {"train.optimizer": "viewer"})


@pytest.mark.parametrize("name", ["step", "_optimizer_step_pre_hooks", "__class__"])
def test_a_checkpoint_cannot_replace_an_optimizers_code(name):
    optimizer("sgd")(lambda parameters, lr: torch.optim.SGD(parameters, lr))
    trainer = trainer_for(SMALL | {"train.optimizer": "sgd"})
    state = trainer.state()
    layout = json_value(state["optimizer"])
    layout["immutable"][1][0]["made"][1]["container"].append({"immutable": ["tuple", [name, 1]]})
    with pytest.raises(InputError, match=f"sets the optimizer's {name}"):
        trainer.restore(state | {"optimizer": json_array(layout)})
