"""Training for a time, training further, and what a run's training cost."""

import pkgutil
from types import SimpleNamespace

import pytest

from agpt_core.base.errors import InputError
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Preset, parse_preset
from agpt_core.experiment.stages.callbacks import Sampler
from agpt_core.experiment.workspaces import Stopped
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.curves import Curves
from agpt_core.runs.extension import add_seeds, add_steps
from agpt_core.runs.reports.selection import Selection
from agpt_core.training.pace import Pace
from tests.support import agpt, agpt_json, losses, prose, queue, run_here, weights
from tests.support.processes import Brake, training


def finished(store, runs):
    runs = control.wait(store, runs)
    assert {run.state for run in runs} == {"done"}, [run.error for run in runs]
    return runs


def again_from_its_preset(store, runs, tmp_path):
    preset = parse_preset(Selection(store, runs).preset(), "again", tmp_path)
    return finished(store, control.launch(store, make_plan(preset)))


def test_each_seed_times_its_own_steps_and_a_preset_repeats_them(store, tiny, tmp_path):
    timed = {key: value for key, value in tiny.items() if key != "train.steps"}
    timed |= {"train.seconds": 0.1, "train.timed_steps": "3:7"}
    runs = finished(store, queue(store, timed, seeds=[1, 2, 3]))
    assert [run.metrics.steps for run in runs] == [run.metrics.budgeted_steps for run in runs]
    assert runs[0].metrics.machine_gflops != runs[1].metrics.machine_gflops
    assert runs[2].metrics.steps == 7
    assert all(0 < run.metrics.budget_used * 0.1 < run.seconds["train"] for run in runs)
    again = again_from_its_preset(store, runs, tmp_path)
    assert [weights(run.folder) for run in again] == [weights(run.folder) for run in runs]
    (group,) = compare(runs + again).groups
    assert group.runs == runs
    (alone,) = again_from_its_preset(store, runs[2:], tmp_path)
    assert alone.config.settings["train.steps"] == 7


def test_a_resumed_run_keeps_its_budgeted_steps(tiny, tmp_path, monkeypatch):
    timed = {key: value for key, value in tiny.items() if key != "train.steps"}
    timed |= {"train.seconds": 1, "train.checkpoint_seconds": 1e-9}
    paces = iter([Pace(1 / 20, 50.0), Pace(1 / 90, 70.0)])
    monkeypatch.setattr("agpt_core.experiment.stages.train.measure_pace", lambda *_: next(paces))

    def stop(_, trainer, __):
        if trainer.step == 5:
            raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Sampler, "after_steps", stop)
        run_here(timed, tmp_path / "run")
    metrics = run_here(timed, tmp_path / "run").metrics
    assert (metrics.steps, metrics.budgeted_steps, metrics.machine_gflops) == (20, 20, 50)


def test_memory_that_compiling_took_is_no_part_of_a_runs_cost(tiny, tmp_path, monkeypatch):
    resident = [125.0]
    resolve_name = pkgutil.resolve_name

    def compile_once(path):
        resident[0] = 202.0
        return resolve_name(path)

    monkeypatch.setattr("agpt_core.experiment.workspaces.resident_mb", lambda: resident[0])
    monkeypatch.setattr(
        "agpt_core.experiment.pipeline.pkgutil", SimpleNamespace(resolve_name=compile_once)
    )
    assert run_here(tiny, tmp_path / "run").metrics.working_rss_mb == 125


def test_the_budget_that_is_given_last_holds():
    def used(own, given):
        (run,) = make_plan(Preset(name="a", settings=own), Overrides(given)).runs
        return run.config.train.seconds, run.config.train.steps

    assert used({"train.steps": 5}, {"train.seconds": 2})[0] == 2
    assert used({"train.seconds": 2}, {"train.steps": 5}) == (None, 5)


def test_flops_are_those_that_pytorch_counts(tiny, tmp_path):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    from agpt_core.models.pytorch.model import to_module

    metrics = run_here(tiny, tmp_path / "run").metrics
    module = to_module(read_checkpoint(tmp_path / "run" / "model.safetensors"))
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 16, dtype=torch.long)).sum().backward()
    counts = counter.get_flop_counts()["Global"]
    dense = sum(count for name, count in counts.items() if "mm" in str(name))
    causal_attention = 3 * 2 * 2 * (16 * 16 / 2) * 16
    assert metrics.flops / metrics.tokens_consumed == (dense + causal_attention) / 16


def test_a_counted_model_pays_for_its_products_its_tables_and_its_pass(tiny, tmp_path):
    both = {"model.prior": 3, "model.recent": 500}
    arms = {
        "plain": {},
        "prior": {"model.prior": 3},
        "both": both,
        "rich": both | {"model.contexts": "rich"},
        "ngram": {"model.kind": "ngram", "model.order": 3},
    }
    shared = {"corpus.source": tiny["corpus.source"]}
    plain, prior, both, rich, ngram = (
        run_here((shared if name == "ngram" else tiny) | keys, tmp_path / name).metrics
        for name, keys in arms.items()
    )
    text = 18_000
    trained = plain.tokens_consumed
    assert plain.flops < prior.flops < both.flops < rich.flops
    inputs = prior.parameters - plain.parameters - 17  # beside a gate's 16 weights and its bias
    products = 4 * inputs + 6 * 16 + 4 * prior.vocab_size
    assert prior.flops - plain.flops == products * trained + 3 * text
    assert {one.tokens_consumed for one in (prior, both, rich)} == {trained + text}
    assert prior.consumed_share == pytest.approx(1 + plain.consumed_share)
    assert (ngram.tokens_consumed, ngram.consumed_share, ngram.flops) == (text, 1, 3 * text)
    stored = read_checkpoint(tmp_path / "prior" / "model.safetensors").tensors
    tables = sum(tensor.nbytes for name, tensor in stored.items() if ".tables." in name)
    assert (plain.tables_mb, prior.tables_mb) == (None, tables / 1e6)
    assert both.tables_mb == pytest.approx((tables + 4 * 4 * text) / 1e6)
    assert ngram.tables_mb > 0


def test_graph_attention_pays_for_the_pass_that_builds_its_graph(corpus, tmp_path):
    keys = {"corpus.source": str(corpus), "model.kind": "graph-attention", "train.steps": 2}
    built = run_here(keys, tmp_path / "built").metrics
    init = {"model.init": tmp_path / "built" / "model.safetensors"}
    given = run_here(keys | init, tmp_path / "given").metrics
    text = 18_000
    assert given.tokens_consumed == 2 * given.tokens_per_step
    assert built.tokens_consumed - given.tokens_consumed == text
    assert built.flops - given.flops == 3 * text
    assert built.tables_mb == pytest.approx(built.vocab_size * (4 + 4 + 1) * 4 / 1e6)


@pytest.fixture
def study(store, tiny):
    arms = {
        "small": {},
        "wide": {"settings": {"model.d_model": 32}},
        "ngram": {"settings": {"model.kind": "ngram"}},
    }
    return finished(store, queue(store, tiny, seeds=[1, 2], arms=arms, baseline="small"))


def test_more_seeds_join_their_rows_once(store, study, tiny, corpus):
    listed = agpt_json("extend", "test-1", "--seeds", "2,3")
    assert [(run["id"], run["arm"], run["seed"]) for run in listed[5:]] == [
        ("test-1.6", "small", 3),
        ("test-1.7", "wide", 3),
    ]
    assert add_seeds(store, store.runs(), [1, 3]) == []
    small, wide, _ = compare(store.runs()).groups
    assert (small.planned_seeds(wide), wide.planned_seeds(small)) == (2, 2)
    assert [len(group.runs) for group in compare(store.runs()).groups] == [3, 3, 1]
    (alone,) = finished(store, queue(store, tiny, seeds=[3]))
    assert weights(alone.folder) == weights(store.run("test-1.6").folder)
    assert store.experiment("test-1").load_preset().seeds == [1, 2, 3]
    corpus.write_text(prose(20_001), encoding="utf-8")
    assert "checksum" in agpt("extend", "test-1", "--seeds", "4", status=2).stderr


def test_more_steps_carry_on_the_curve_and_the_cost(store, study, tmp_path):
    parent = study[0]
    before = weights(parent.folder)
    children = finished(store, add_steps(store, study, 20))
    child = children[0]
    assert {run.launched_seeds for run in children} == {2}
    assert [(run.arm, run.seed) for run in children] == [
        (run.arm, run.seed) for run in study if run.seed
    ]
    curve = losses(store, child.id)["train"]
    assert [step for step, _ in curve] == list(range(1, 51))
    assert curve[:30] == losses(store, parent.id)["train"]
    assert (child.metrics.steps, child.metrics.flops) == (50, parent.metrics.flops * 50 / 30)
    assert Curves(store, child.id).read()["train"]["seconds"][30] > parent.seconds["train"]
    assert child.metrics.nll < parent.metrics.nll
    assert weights(parent.folder) == before

    faced = {g.label: g.against.label for g in compare(store.runs(), "small").groups if g.against}
    assert faced["wide"] == "small"
    assert faced["wide +20 steps"] == "small +20 steps"

    # Only the latest of each line goes on, and from the start it comes to the same bits.
    grandchildren = finished(store, add_steps(store, store.runs(), 5))
    assert [run.point for run in grandchildren] == [{"train.further": [20, 5]}] * 4
    (again,) = again_from_its_preset(store, grandchildren[:1], tmp_path)
    assert weights(again.folder) == weights(grandchildren[0].folder)
    with pytest.raises(InputError, match="trained further"):
        add_steps(store, [run for run in study if run.arm == "ngram"], 5)


def test_a_run_that_is_stopped_in_a_later_leg_resumes_to_the_same_bits(store, tiny, tmp_path):
    brake = Brake(tmp_path)
    settings = tiny | brake.settings | {"train.steps": 10, "train.further": [2000]}
    (run,) = queue(store, settings, plugins=brake.plugins)
    (stopped,) = control.wait(store, control.stop(store, [training(store, run)]))
    assert stopped.state == "stopped"
    brake.release()
    resumed = control.resume(store, [stopped])
    run, unbroken = finished(store, resumed + queue(store, settings, plugins=brake.plugins))
    assert weights(run.folder) == weights(unbroken.folder)
    assert losses(store, run.id) == losses(store, unbroken.id)


def test_an_experiments_preset_pins_its_corpus(store, study, corpus, tmp_path):
    (tmp_path / "pinned.toml").write_text(agpt("presets", "test-1").stdout, encoding="utf-8")
    again = agpt_json("run", "pinned.toml")
    assert [(run["arm"], run["metrics"]["nll"]) for run in again] == [
        (run.arm, run.metrics.nll) for run in study
    ]
    corpus.write_text(prose(20_001), encoding="utf-8")
    assert "checksum" in agpt("run", "pinned.toml", status=2).stderr


def budgeted(tiny, **budget):
    own = {key: value for key, value in tiny.items() if key != "train.steps"}
    return own | {f"train.{name}": value for name, value in budget.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.accumulate": 3},
        {"model.prior": 4, "model.recent": 64},
        {"corpus.tokenizer": "word", "train.sampled": 32},
        {"model.kind": "trigram-mlp"},
    ],
)
def test_a_budget_of_flops_or_tokens_is_met_within_half_a_step(tiny, tmp_path, settings):
    if "model.kind" in settings:
        del tiny["model.n_layers"]
    one, two = (
        run_here(tiny | settings | {"train.steps": n}, tmp_path / str(n)).metrics for n in (1, 2)
    )
    for key, name in (("flops", "flops"), ("tokens", "tokens_consumed")):
        step = two[name] - one[name]
        budget = int(one[name] + 6.3 * step)
        spent = run_here(budgeted(tiny, **{key: budget}) | settings, tmp_path / key).metrics
        assert spent.steps == 7
        assert abs(spent[name] - budget) <= step / 2


def test_a_budget_that_counting_uses_up_is_refused_at_launch(store, tiny):
    with pytest.raises(InputError, match="Counting the training text takes 18,000 tokens"):
        queue(store, budgeted(tiny, tokens=5000) | {"model.prior": 3})
    assert not store.runs()


def test_a_run_has_one_budget_and_the_latest_layer_sets_it(tiny):
    preset = Preset(name="test", settings=budgeted(tiny, flops=1e9))
    for key, budget in (("steps", None), ("epochs", None), ("tokens",) * 2, ("seconds",) * 2):
        (run,) = make_plan(preset, Overrides({f"train.{key}": 5})).runs
        assert run.config.train.budget == budget
    with pytest.raises(InputError, match="flops and tokens are both budgets"):
        make_plan(Preset(name="test", settings=budgeted(tiny, flops=1e9, tokens=100)))


def test_further_steps_follow_a_budget(tiny, tmp_path):
    assert run_here(budgeted(tiny, tokens=640, further=3), tmp_path).metrics.steps == 10 + 3


def test_a_held_out_run_also_scores_its_validation_slice(tiny, tmp_path):
    both = run_here(tiny | {"corpus.validation": True}, tmp_path / "both").metrics
    slice_only = run_here(tiny | {"eval.protocol": "validation"}, tmp_path / "slice").metrics
    assert both.validation_bpc == slice_only.bpc != both.bpc
    assert run_here(tiny, tmp_path / "none").metrics.validation_bpc is None


def test_timing_a_step_keeps_the_counts_of_the_text_that_is_fine_tuned_on(tiny, tmp_path):
    run_here(tiny | {"model.prior": 3}, tmp_path / "parent")
    (tmp_path / "new.txt").write_text(prose(20_000, seed=1), encoding="utf-8")
    tuned = {
        "corpus.source": str(tmp_path / "new.txt"),
        "model.init": str(tmp_path / "parent" / CHECKPOINT_FILE),
    }
    timed = run_here(tuned | {"train.seconds": 0.05}, tmp_path / "timed").metrics
    run_here(tuned | {"train.steps": timed.budgeted_steps}, tmp_path / "stepped")
    assert weights(tmp_path / "timed") == weights(tmp_path / "stepped")
