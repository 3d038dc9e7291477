"""`try`, `history` and `confirm`, on real runs. Most execute in this process, to save time."""

import csv
import itertools
import json
import random
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import tomli_w

from agpt_core.base.errors import AgptError, InputError
from agpt_core.experiment import pipeline
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.plan import Overrides
from agpt_core.experiment.settings import nest
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.runs import control
from agpt_core.runs.loop import Progress, confirm_best, read_history, try_version
from agpt_core.runs.queue import processes
from agpt_core.runs.reports.bundles import import_bundle, write_bundle
from agpt_core.runs.reports.history import (
    export_history,
    history_json,
    history_notes,
    history_plot,
    try_facts,
)
from agpt_core.runs.store import Store
from agpt_tui.feed import Snapshot
from tests.support import AGPT, agpt, agpt_json, prose, queue, until

SLOW, QUICK, NEARLY = ({"train.lr": lr} for lr in (1e-4, 0.02, 0.0201))
SCHEDULE = """from agpt_core.plugins import schedule

@schedule("flat")
def flat(progress):
    return {}
"""
SCORE = """from agpt_core.evaluation.evaluators import Score, evaluator

@evaluator
def surprise(evaluation):
    return Score("surprise", [evaluation.likelihood.nll], [1.0], higher_is_better=True)
"""


def execute(store, runs):
    for run in runs:
        if not store.claim(run.id, 0):
            continue
        workspace = RunWorkspace(
            run.folder, Cache(store.home), lambda update, run=run: store.report(run.id, update)
        )
        outcome = Outcome("done")
        try:
            pipeline.run_pipeline(run.config, workspace)
        except AgptError as error:
            outcome = Outcome("failed", str(error))
        workspace.flush()
        store.end(run.id, outcome, if_state=["running"])
    return [store.run(run.id) for run in runs]


HERE = Progress(wait=execute)


@pytest.fixture
def store(home, monkeypatch):
    """One that has no queue."""
    monkeypatch.setattr(processes, "_start_supervisor", lambda *_: None)
    with closing(Store(home)) as store:
        yield store


@pytest.fixture
def preset(tmp_path, tiny):
    return write_preset(tmp_path / "mine.toml", tiny)


def write_preset(path, settings, **top):
    path.parent.mkdir(exist_ok=True)
    path.write_text(tomli_w.dumps(top | nest(settings)), encoding="utf-8")
    return str(path)


def attempt(store, preset, settings=None, **options):
    return try_version(store, preset, Overrides(settings or {}), **{"progress": HERE} | options)


def decisions(store, preset):
    return [(tried.experiment, tried.decision) for tried in read_history(store, preset).tries]


def test_a_gain_is_kept_a_loss_discarded_and_a_tie_leaves_the_best(store, preset):
    worse = {"train.lr": 2e-4}
    first, kept, lost, tie = (attempt(store, preset, one) for one in (SLOW, QUICK, worse, NEARLY))
    assert [t.decision for t in (first, kept, lost, tie)] == [
        "first",
        "keep",
        "discard",
        "undecided",
    ]
    assert [t.against for t in (first, kept, lost, tie)] == [None, "mine-1", "mine-2", "mine-2"]
    assert kept.changes == ["train.lr 0.0001→0.02"]
    assert kept.interval[1] < 0 < lost.interval[0]
    assert [len(store.runs(f"mine-{n}")) for n in (1, 2, 3, 4)] == [3, 8, 3, 8]
    assert {run.metrics.protocol for run in store.runs()} == {"validation"}
    assert read_history(store, preset).best() == kept


def test_a_version_that_comes_again_runs_nothing(store, preset):
    attempt(store, preset, SLOW, note="start")
    kept = attempt(store, preset, QUICK, note="faster")
    assert attempt(store, preset, QUICK | {"train.threads": 1}, note="faster") == kept
    back = attempt(store, preset, SLOW, note="back")
    assert attempt(store, preset, SLOW) == back
    assert attempt(store, preset, QUICK) == kept
    attempt(store, preset, {"train.lr": 2e-4})
    assert attempt(store, preset, SLOW) == back
    assert decisions(store, preset) == [
        ("mine-1", "first"),
        ("mine-2", "keep"),
        ("mine-1", "discard"),
        ("mine-3", "discard"),
    ]
    assert [experiment.remark for experiment in store.experiments()[:2]] == [
        "start\nback",
        "faster",
    ]
    assert store.count() == 9


def test_code_is_part_of_a_version_and_its_failures_are_recorded(store, tmp_path, tiny):
    settings = tiny | QUICK | {"train.schedule": "flat"}
    preset = write_preset(tmp_path / "mine.toml", settings, plugins=["flat.py"])

    def with_factor(code):
        (tmp_path / "flat.py").write_text(SCHEDULE.format(code), encoding="utf-8")
        return attempt(store, preset)

    codes = ("1 / 0", "0.01", "1", "1  # a comment", "(", "(", "1e30", "0.01")
    tries = list(map(with_factor, codes))
    assert [(tried.decision, tried.failure) for tried in tries] == [
        ("discard", "crashed"),
        ("first", None),
        ("keep", None),
        ("undecided", None),
        ("discard", "crashed"),
        ("discard", "crashed"),
        ("discard", "diverged"),
        ("discard", None),
    ]
    assert "flat.py, line 5: SyntaxError" in tries[4].reason
    assert tries[2].changes == tries[4].changes == ["flat.py +1 -1"]
    assert len(tries[3].runs) == 3
    assert len(decisions(store, preset)) == 7
    (tmp_path / "flat.py").unlink()
    assert confirm_best(store, preset, seeds=[21, 22, 23], progress=HERE).tested().delta < -10


def test_another_text_starts_anew_and_another_tokenizer_does_not(store, preset, tmp_path):
    (tmp_path / "other.txt").write_text(prose(20_000, seed=1), encoding="utf-8")
    other = {"corpus.source": str(tmp_path / "other.txt")}
    attempt(store, preset, QUICK)
    assert attempt(store, preset, SLOW | other).decision == "first"
    assert attempt(store, preset, QUICK | other).against == "mine-2"
    assert attempt(store, preset, QUICK).decision == "first"
    assert read_history(store, preset).best().experiment == "mine-1"
    in_bytes = attempt(store, preset, SLOW | {"corpus.tokenizer": "byte"})
    assert (in_bytes.against, in_bytes.decision) == ("mine-1", "discard")
    assert history_json(read_history(store, preset))["tries"][-1]["metric"] == "bpc"


def test_a_metric_decides_until_another_is_named(store, tmp_path, tiny):
    (tmp_path / "score.py").write_text(SCORE, encoding="utf-8")
    preset = write_preset(tmp_path / "mine.toml", tiny, plugins=["score.py"])
    with pytest.raises(InputError, match="no score surprize"):
        attempt(store, preset, QUICK, metric="surprize")
    assert attempt(store, preset, QUICK, metric="surprise").decision == "first"
    assert attempt(store, preset, SLOW).decision == "keep"
    assert attempt(store, preset, SLOW, metric="ppl").decision == "first"
    assert attempt(store, preset, QUICK).decision == "keep"


def test_a_metric_that_nothing_gives_is_refused_before_anything_is_stored(store, tmp_path, tiny):
    (tmp_path / "flat.py").write_text(SCHEDULE.format(1.0), encoding="utf-8")
    for plugins in ([], ["flat.py"]):
        preset = write_preset(tmp_path / "mine.toml", tiny, plugins=plugins)
        with pytest.raises(InputError, match=r"no score bcp.*bp"):
            attempt(store, preset, metric="bcp")
    assert not store.experiments()


def test_the_last_metric_is_refused_once_its_evaluator_is_gone(store, tmp_path, tiny):
    (tmp_path / "score.py").write_text(SCORE, encoding="utf-8")
    preset = write_preset(tmp_path / "mine.toml", tiny, plugins=["score.py"])
    attempt(store, preset, metric="surprise")
    write_preset(tmp_path / "mine.toml", tiny)
    with pytest.raises(InputError, match=r"no score surprise.*last try.*--metric ppl"):
        attempt(store, preset, QUICK)
    assert decisions(store, preset) == [("mine-1", "first")]
    assert attempt(store, preset, QUICK, metric="ppl").decision == "first"


def test_models_without_randomness_run_once(store, tmp_path, corpus):
    settings = {"corpus.source": str(corpus), "model.kind": "ngram"}
    preset = write_preset(tmp_path / "mine.toml", settings)
    attempt(store, preset, {"model.order": 1})
    assert attempt(store, preset, {"model.order": 4}).decision == "keep"
    assert confirm_best(store, preset, progress=HERE).tested().verdict == "better"
    assert store.count() == 4


def test_the_best_runs_again_after_an_upgrade(store, preset, monkeypatch):
    attempt(store, preset, SLOW)
    monkeypatch.setattr(pipeline, "code_fingerprint", lambda *_: "upgraded")
    assert attempt(store, preset, QUICK).decision == "keep"
    again = [(run.seed, run.code) for run in store.runs("mine-1")[3:]]
    assert again == [(1, "upgraded"), (2, "upgraded"), (3, "upgraded")]


def test_each_run_opens_beside_the_run_that_it_was_decided_against(store, preset, monkeypatch):
    def baseline(run_id):
        experiments = {one.id: one for one in store.experiments()}
        snapshot = Snapshot({run.id: run for run in store.runs()}, experiments)
        return snapshot.baseline_of(snapshot.runs[run_id]).id

    attempt(store, preset, QUICK)
    assert attempt(store, preset, SLOW).against_runs == ["mine-1.1", "mine-1.2", "mine-1.3"]
    monkeypatch.setattr(pipeline, "code_fingerprint", lambda *_: "upgraded")
    assert attempt(store, preset, {"train.lr": 1e-5}).decision == "discard"
    assert (baseline("mine-2.2"), baseline("mine-3.2")) == ("mine-1.2", "mine-1.5")
    attempt(store, preset, SLOW)  # this try replaces that version's first
    assert (baseline("mine-2.2"), baseline("mine-2.5")) == ("mine-1.2", "mine-1.5")


def test_repeating_a_try_that_did_not_record_the_best_runs_keeps_its_place(store, preset):
    for settings in (QUICK, SLOW, {"train.lr": 1e-5}):
        attempt(store, preset, settings)
    loop = store.experiment("mine-2").loop
    del loop["tries"][0]["against_runs"]
    store.update_experiment("mine-2", {"loop": loop})
    assert attempt(store, preset, SLOW).number == 2


def test_a_best_whose_data_is_gone_keeps_its_seeds(store, tmp_path, tiny, corpus):
    (tmp_path / "valid.txt").write_text(prose(24_000)[21_000:], encoding="utf-8")
    preset = write_preset(tmp_path / "mine.toml", tiny | QUICK | {"corpus.valid": "valid.txt"})
    attempt(store, preset)
    corpus.write_text(prose(20_010), encoding="utf-8")
    tried = attempt(store, preset, max_seeds=4)
    assert (tried.against, tried.changes) == ("mine-1", ["other corpus.source"])
    assert len(store.runs("mine-1")) == 3


def test_a_failed_run_of_the_best_is_repeated_once_in_each_try(store, preset):
    def lose_a_run(store, runs):
        for run in runs:
            if run.id == "mine-1.4":
                failures.append(store.end(run.id, Outcome("failed", "Killed"), if_state=["queued"]))
        return execute(store, runs)

    failures = []
    attempt(store, preset, QUICK)
    for count in (1, 2):
        attempt(store, preset, NEARLY, progress=Progress(wait=lose_a_run))
        assert len(failures) == count
    attempt(store, preset, NEARLY)
    assert [run.state for run in store.runs("mine-1")] == ["done"] * 8


def test_each_figure_is_in_the_score_that_it_names(store, preset):
    attempt(store, preset, SLOW)
    attempt(store, preset, {"train.lr": 0.003})
    in_bytes = QUICK | {"corpus.tokenizer": "byte", "train.steps": 100}
    assert attempt(store, preset, in_bytes).decision == "keep"
    attempt(store, preset, in_bytes | SLOW, metric="ppl")
    confirm_best(store, preset, seeds=[21, 22, 23], progress=HERE)
    history = read_history(store, preset)
    tries = history_json(history)["tries"]
    assert [one["delta_metric"] for one in tries] == [None, "ppl", "bpc", "ppl"]
    assert {one["metric"] for one in tries} == {"bpc"}
    assert try_facts(history, history.tries[1])["against"].endswith(") in ppl")
    assert "better. bpc" in history_notes(history)[0]


def test_a_preset_that_is_named_like_a_version_does_not_hide_it(store, preset, tmp_path, tiny):
    attempt(store, preset, SLOW)
    write_preset(tmp_path / "mine-1.toml", tiny)
    assert agpt_json("try", preset, "--set", "train.lr=1e-4")["experiment"] == "mine-1"
    Path(preset).unlink()
    assert decisions(store, preset) == [("mine-1", "first")]


def test_presets_of_one_name_have_a_history_each(store, preset, tmp_path, tiny):
    other = write_preset(tmp_path / "elsewhere" / "mine.toml", tiny)
    attempt(store, preset, SLOW)
    with pytest.raises(InputError, match="agpt history mine-1"):
        read_history(store, other)
    assert attempt(store, other, QUICK).decision == "first"
    assert decisions(store, "mine") == decisions(store, "mine-1") == [("mine-1", "first")]


@pytest.mark.parametrize(
    ("top", "settings", "message"),
    [
        ({"arms": {"a": {}, "b": {"train": {"lr": 0.1}}}}, {}, "--arm: a, b"),
        ({"sweep": {"train.lr": [0.1, 0.2]}}, {}, "sweeps train.lr"),
        ({"until": "build"}, {}, "needs a score"),
        ({"plugins": ["missing.py"]}, {}, "Cannot read the plugin"),
        ({}, {"eval.protocol": "heldout"}, "cannot be set"),
    ],
)
def test_what_is_not_one_version_is_refused(store, tmp_path, tiny, top, settings, message):
    with pytest.raises(InputError, match=message):
        attempt(store, write_preset(tmp_path / "mine.toml", tiny, **top), settings)
    assert not store.count()


def test_no_decision_depends_on_the_heldout_text(store, tmp_path, tiny, corpus):
    text = corpus.read_text(encoding="utf-8")
    tail = len(text) // 11
    garbled = tmp_path / "garbled.txt"
    shuffled = "".join(random.Random(0).sample(text[-tail:], tail))
    garbled.write_text(text[:-tail] + shuffled, encoding="utf-8")
    outcomes, heldout = [], []
    for source in (corpus, garbled):
        preset = write_preset(source.with_suffix(".toml"), tiny | {"corpus.source": str(source)})
        tries = [attempt(store, preset, one, max_seeds=4) for one in (SLOW, QUICK, NEARLY, SLOW)]
        outcomes.append([(t.decision, t.delta, t.interval, len(t.runs)) for t in tries])
        heldout.append(confirm_best(store, preset, seeds=[9], progress=HERE).runs[-1].metrics.ppl)
    assert outcomes[0] == outcomes[1]
    assert heldout[1] > 1.1 * heldout[0]


def test_confirm_takes_fresh_seeds_and_every_scoring_is_counted(store, preset, tiny):
    attempt(store, preset, SLOW)
    attempt(store, preset, QUICK)
    assert not read_history(store, preset).heldout_runs()
    first, second = (confirm_best(store, preset, progress=HERE) for _ in range(2))
    assert first.versions == ["mine-1", "mine-2"]
    assert first.tested().verdict == "better"
    assert [run.seed for run in first.runs] == [*range(1001, 1006)] * 2
    assert [run.seed for run in second.runs] == [*range(1006, 1011)] * 2
    with pytest.raises(InputError, match="not new"):
        confirm_best(store, preset, seeds=[2, 77], progress=HERE)
    (ordinary,) = execute(store, queue(store, tiny | QUICK, seeds=[1001]))
    assert ordinary.metrics.nll == first.runs[5].metrics.nll
    assert history_json(read_history(store, preset))["heldout_scorings"] == 21


def test_a_history_follows_its_experiments(store, preset, home, tmp_path):
    for settings in (SLOW, {"train.lr": 0.003}, QUICK):
        attempt(store, preset, settings)
    before = history_json(read_history(store, preset))
    write_bundle(store, store.runs(), tmp_path / "all.agpt", checkpoints=False)
    store.close()
    for path in home.glob("store.sqlite*"):
        path.unlink()
    with closing(Store(home)) as rebuilt, closing(Store(tmp_path / "theirs")) as theirs:
        assert history_json(read_history(rebuilt, preset)) == before
        control.remove(rebuilt, rebuilt.runs("mine-3"))
        assert read_history(rebuilt, preset).best().experiment == "mine-2"
        assert import_bundle(theirs, tmp_path / "all.agpt").new_runs == 9
        with pytest.raises(InputError, match="has not been tried"):
            read_history(theirs, preset)


def test_a_history_exports_as_a_table_and_a_picture(store, preset, tmp_path):
    attempt(store, preset, SLOW, note="=start | here")
    attempt(store, preset, QUICK)
    attempt(store, preset, {"train.lr": 2e-4})
    history = read_history(store, preset)
    for suffix in ("csv", "md", "svg"):
        export_history(history, tmp_path / f"out.{suffix}")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["note"], rows[2]["decision"]) == ("'=start | here", "discard")
    means = [sum(run.metrics.ppl for run in store.runs(f"mine-{n}")) / 3 for n in (1, 2)]
    steps = history_plot(history).series[0]
    assert steps.x.tolist() == [1, 2, 2, 3]
    assert steps.y == pytest.approx([means[0], means[0], means[1], means[1]])
    assert r"=start \| here" in (tmp_path / "out.md").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="exists"):
        export_history(history, tmp_path / "out.svg")


def test_two_tries_at_once_take_turns(store, preset, home):
    is_waiting = threading.Event()

    def second():
        with closing(Store(home)) as own:
            progress = Progress(say=lambda _: is_waiting.set(), wait=execute)
            attempt(own, preset, QUICK, progress=progress)

    def wait_for_second(store, runs):
        thread.start()
        assert is_waiting.wait(60)
        return execute(store, runs)

    thread = threading.Thread(target=second)
    attempt(store, preset, SLOW, progress=Progress(wait=wait_for_second))
    thread.join()
    assert decisions(store, preset) == [("mine-1", "first"), ("mine-2", "keep")]


class Killed(BaseException):
    pass


def test_a_try_cut_off_after_any_run_gives_the_same_decision(store, tmp_path, tiny):
    def cut_off(store, runs):
        execute(store, runs[:1])
        store.end(runs[-1].id, Outcome("interrupted"), if_state=["queued"])
        raise Killed

    whole, cut = (write_preset(tmp_path / f"{name}.toml", tiny) for name in ("whole", "cut"))
    for preset in (whole, cut):
        attempt(store, preset, QUICK)
    expected = attempt(store, whole, NEARLY)
    for kills in itertools.count():  # noqa: B007
        with suppress(Killed):
            found = attempt(store, cut, NEARLY, progress=Progress(wait=cut_off))
            break
    assert kills == 13
    assert (found.number, found.reason, found.interval) == (2, expected.reason, expected.interval)


@pytest.mark.slow
def test_the_commands_suit_a_script_and_survive_a_kill(preset, home, tmp_path):
    files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert agpt_json("try", preset, "--set", "train.lr=1e-4")["decision"] == "first"
    command = ["try", preset, "--set", "train.lr=0.02", "-m", "[bold]faster"]
    with closing(Store(home)) as store, subprocess.Popen([*AGPT, *command]) as process:
        until(lambda: store.runs("mine-2"))
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    kept = agpt_json(*command)
    assert (kept["decision"], kept["experiment"], kept["seeds"]) == ("keep", "mine-2", 3)
    assert "discard. It is worse" in agpt("try", preset, "--set", "train.lr=1e-4", status=3).stdout
    runs = agpt_json("confirm", preset, "--seeds", "11,12,13")
    assert [run["arm"] for run in runs] == ["first"] * 3 + ["best"] * 3
    shown = agpt("history", preset).stdout
    assert "[bold]faster" in shown
    assert "scored 6 times, by 1 confirmation" in shown
    (confirmation,) = json.loads(agpt("history", preset, "--json").stdout)["confirmations"]
    assert confirmation["verdict"] == "better"
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == files
