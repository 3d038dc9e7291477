"""Runs that a release with another reader left: what goes on, and what is refused."""

import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.from_files import scoring_settings
from agpt_core.experiment.pipeline import store_config
from agpt_core.experiment.plan import make_plan
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.presets import Preset, load_preset
from agpt_core.experiment.settings import StoredConfig, nest
from agpt_core.lens.comparison import Lens
from agpt_core.lens.subjects import open_subject, scored_text
from agpt_core.lens.training_text import training_text
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.extension import add_steps
from agpt_core.runs.launching import check_search_can_continue
from agpt_core.runs.store.records import NewExperiment, NewRun
from agpt_core.text import split, vocabulary
from tests.support import TINY, prose, run_here
from tests.support.texts import as_jsonl, save, sentences, separated

ROWS = sentences(0)


@pytest.fixture
def other_reader(home, monkeypatch):
    """Inside it, documents are shuffled in the reverse order."""
    shuffle_by_content = split.shuffle_by_content

    def reversed_shuffle(documents, most):
        documents.hashes = np.invert(documents.hashes)
        return shuffle_by_content(documents, most)

    @contextmanager
    def patched():
        with monkeypatch.context() as patch:
            patch.setattr(split, "shuffle_by_content", reversed_shuffle)
            yield
        forget_cache(home)

    return patched


def forget_cache(home):
    """Another release has a cache of its own."""
    for folder in (home, *home.glob("runs/*")):
        Cache(folder).clear()


def stored_run(store, settings, state, *, seed=42, trial=None):
    """Trained in this process, and stored in the given state."""
    plan = make_plan(Preset(name="old", settings=settings))
    (checked,) = check_runs([run.config for run in plan.runs])
    config = replace(store_config(checked.config), seed=seed)
    new = NewRun(
        arm="default", config=config, point={}, published=None, memory_estimate=1, launcher=None
    )
    experiment = NewExperiment(command="run", preset=plan.preset.model_dump(mode="json"))
    (run,) = store.runs(store.add_experiment(experiment, [replace(new, trial=trial)]))
    metrics = run_here(settings, run.folder).metrics
    store.update(run.id, {"state": state, "metrics": metrics})
    return store.run(run.id)


@pytest.fixture
def settings():
    return TINY | {"corpus.source": save("stories.txt", separated(ROWS))}


def test_a_run_of_another_split_says_why_it_cannot_go_on(store, other_reader, settings):
    with other_reader():
        stopped = stored_run(store, settings, "stopped")
        done = stored_run(store, settings, "done")
    before = (stopped.folder / CHECKPOINT_FILE).read_bytes()
    why = r"read or split stories\.txt differently.*--init old-"
    with pytest.raises(InputError, match=why):
        control.resume(store, [stopped])
    with pytest.raises(InputError, match=why):
        add_steps(store, [done], 10)
    with pytest.raises(InputError, match=why):  # a worker, if it was queued before the upgrade
        run_here(settings, stopped.folder)
    assert [run.state for run in store.runs()] == ["stopped", "done"]
    assert (stopped.folder / CHECKPOINT_FILE).read_bytes() == before


def test_a_run_whose_corpus_is_refused_today_can_be_started_from(store, home, monkeypatch):
    books = [prose(size, seed) for seed, size in enumerate([9000, 8000, 7000, 6000])]
    settings = TINY | {"corpus.source": save("books.txt", separated(books))}
    with monkeypatch.context() as patch:
        patch.setattr(split, "_TOLERANCE", 100)
        patch.setattr(split, "_shares", lambda *_: (0.25, 0))
        run = stored_run(store, settings, "stopped")
    forget_cache(home)
    with pytest.raises(InputError, match=f"too uneven.*--init {run.id}.*corpus.documents=none"):
        control.resume(store, [run])
    advice = {"model.init": str(run.folder / CHECKPOINT_FILE), "corpus.documents": "none"}
    assert run_here(settings | advice, Path("tuned")).metrics.seen != "unseen"


def test_a_run_of_another_vocabulary_says_so(store, home, monkeypatch, settings):
    settings |= {"corpus.tokenizer": "bpe", "corpus.vocab_size": 300}
    with monkeypatch.context() as patch:
        patch.setattr(vocabulary, "BPE_SAMPLE", 2000)
        run = stored_run(store, settings, "stopped")
    forget_cache(home)
    with pytest.raises(InputError, match="another vocabulary"):
        run_here(settings, run.folder)


@pytest.mark.parametrize(("has_sketch", "label"), [(True, "seen"), (False, "unknown")])
def test_its_model_serves_as_a_start_and_is_never_unseen(
    store, other_reader, settings, has_sketch, label
):
    with other_reader():
        path = stored_run(store, settings, "done").folder / CHECKPOINT_FILE
    if not has_sketch:  # as 0.1.0 wrote it
        checkpoint = read_checkpoint(path)
        provenance = checkpoint.description.provenance
        bare = tuple(e.model_copy(update={"sketch": ()}) for e in provenance.exposures)
        changes = {"provenance": provenance.model_copy(update={"exposures": bare})}
        replace(checkpoint, description=checkpoint.description.model_copy(update=changes)).save(
            path
        )
    given = {"corpus.source": settings["corpus.source"]}
    scored = run_here(scoring_settings(path, given, Workspace()) | given, Path("eval"))
    tuned = run_here(settings | {"model.init": str(path)}, Path("tuned"))
    assert (scored.metrics.seen, tuned.metrics.seen) == (label, label)


def test_the_lens_does_not_pass_todays_split_off_as_the_runs(store, other_reader, settings):
    with other_reader():
        old = stored_run(store, settings, "done")
    for run, is_rebuilt in [(old, False), (stored_run(store, settings, "done"), True)]:
        subject = open_subject(store, run.id)
        notes = Lens(subject, None, scored_text(subject), Workspace()).text.notes
        assert any("may have seen" in note for note in notes) != is_rebuilt
        found = training_text(subject.checkpoint, subject.checkpoint.tokenizer(), Workspace())
        assert (found is not None) == is_rebuilt


def test_files_that_were_read_differently_are_never_unseen():
    source = save("rows.jsonl", as_jsonl(ROWS))
    run_here({"corpus.source": source, "model.kind": "ngram"}, Path("run"))
    save(source, as_jsonl(sentences(1)))  # so that the sketch finds nothing
    given = {"corpus.source": source}
    implied = scoring_settings(Path("run", CHECKPOINT_FILE).absolute(), given, Workspace())
    assert run_here(implied | given, Path("eval")).metrics.seen == "unknown"


def test_its_score_is_neither_pooled_nor_ranked_with_a_new_one(store, other_reader, settings):
    with other_reader():
        old = stored_run(store, settings, "done", seed=1)
    new = stored_run(store, settings, "done", seed=2)
    comparison = compare([old, new], pool_code=True)
    assert [len(group.runs) for group in comparison.groups] == [1, 1]
    assert len(comparison.rankings) == 2


def test_a_search_goes_on_only_if_its_trials_would_score_the_same_text(
    store, other_reader, settings
):
    settings |= {"eval.protocol": "validation"}
    with other_reader():
        old = stored_run(store, settings, "done", trial=1)
    check_search_can_continue(store, [stored_run(store, settings, "done", trial=1)])
    with pytest.raises(InputError, match="on another part of stories"):
        check_search_can_continue(store, [old])


@pytest.mark.parametrize(
    ("stored", "format_"),
    [
        ({"format": 1}, "text"),
        ({"format": 2, "corpus.rules": 1}, "text"),
        ({"format": 2, "corpus.rules": 2}, None),
    ],
)
def test_a_stored_config_keeps_how_its_files_were_read(stored, format_):
    settings = StoredConfig.from_json(nest({"corpus.source": "a.csv"} | stored)).settings
    assert "corpus.rules" not in settings
    assert settings.get("corpus.format") == format_


def test_a_stored_experiment_with_the_first_rules_runs_again(store, home, settings):
    run = stored_run(store, settings, "done")
    with closing(sqlite3.connect(home / "store.sqlite")) as connection, connection:
        key = '$.arms.default.settings."corpus.rules"'
        connection.execute("UPDATE experiments SET preset = json_set(preset, ?, 1)", (key,))
    (planned,) = make_plan(store.experiment(run.experiment).load_preset()).runs
    assert planned.config.corpus.format == "text"


@pytest.mark.parametrize(
    "line", ["corpus.rules = {}", "arms.a.corpus.rules = {}", 'sweep."corpus.rules" = [{}]']
)
def test_a_preset_file_may_have_rules_2_and_is_told_what_to_do_about_rules_1(line):
    assert len(make_plan(load_preset(save("a.toml", line.format(2)))).runs) == 1
    with pytest.raises(InputError, match=r'Delete that line.*corpus\.format = "text"'):
        load_preset(save("a.toml", line.format(1)))
