"""Choosing an engine, and what both record. None of this needs PyTorch."""

import json
import subprocess
import sys

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.experiment.catalogue import concise
from agpt_core.experiment.config import resolve, schema
from agpt_core.experiment.pipeline import restore_config, store_config, used_settings
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.presets import load_preset, parse_preset
from agpt_core.experiment.settings import StoredConfig
from agpt_core.models.transformer import Transformer
from agpt_core.runs import control
from agpt_core.runs.comparison.labels import identity_key
from agpt_core.runs.reports.pinned import experiment_preset, runs_preset
from agpt_core.runs.store.records import Launcher, NewExperiment, NewRun
from tests.support import ROOT, agpt, queue, sets

LSTM = ROOT / "docs" / "examples" / "lstm.toml"


def test_a_gpu_implies_torch_for_networks_alone():
    on_gpu = {"train.device": "cuda:1"}
    assert used_settings(resolve(on_gpu))["train.engine"] == "torch"
    for other in ({"model.kind": "ngram"}, {"until": "build"}):
        assert store_config(resolve(on_gpu | other)).device == "cpu"


def speed_keys(settings):
    return settings.get("train.precision"), settings.get("train.cuda_graph")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("float32", None)),
        ({"train.engine": "torch"}, ("float32", None)),
        ({"train.device": "mps"}, ("float32", None)),
        ({"train.precision": "mixed"}, ("mixed", None)),
        ({"train.device": "cuda:1"}, ("mixed", True)),
        ({"train.device": "cuda", "train.precision": "float32"}, ("float32", True)),
        ({"train.device": "cuda", "model.kind": "hf", "model.init": "/a"}, ("float32", False)),
        ({"train.device": "cuda", "model.kind": "ngram"}, (None, None)),
    ],
)
def test_only_the_built_in_transformer_on_cuda_has_the_fast_path_by_default(settings, expected):
    assert speed_keys(store_config(resolve(settings)).settings) == expected


def speed_keys_with(preset, changes):
    config = make_plan(preset, Overrides(changes)).runs[0].config
    return speed_keys(used_settings(config))


@pytest.mark.parametrize(
    "sweep",
    [{}, {"train.device": ["cuda:0", "cuda:1"]}, {"model.kind": ["transformer", "ngram"]}],
    ids=str,
)
def test_no_preset_of_a_transformer_on_cuda_hands_a_module_its_fast_path(store, corpus, sweep):
    pytest.importorskip("torch")
    settings = {"corpus.source": str(corpus), "corpus.sha256": "0" * 64, "train.device": "cuda"}
    settings = {key: value for key, value in settings.items() if key not in sweep}
    preset = load_preset(str(LSTM)).model_copy(update={"sweep": sweep})
    plan = make_plan(preset, Overrides(settings, arms=("transformer",), seeds=(1,)))
    unused = {"published": None, "memory_estimate": 0, "launcher": Launcher("", {})}
    new = [
        NewRun(arm=r.arm, config=store_config(r.config), point=r.point, **unused) for r in plan.runs
    ]
    stored = NewExperiment(command="run", preset=plan.preset.model_dump(mode="json"))
    experiment = store.experiment(store.add_experiment(stored, new))
    runs = store.runs(experiment.id)
    pinned = experiment_preset(experiment, runs), runs_preset(experiment, runs[:1])
    for again in (plan.preset, *(parse_preset(text, "again", ROOT) for text in pinned)):
        assert speed_keys_with(again, {}) == ("mixed", True)
        assert speed_keys_with(again, {"model.kind": "lstm"}) == ("float32", False)


def test_an_experiment_run_again_has_only_the_precision_that_it_asked_for():
    for asked, expected in (({}, "mixed"), ({"train.precision": "float32"}, "float32")):
        preset = make_plan(load_preset("fast"), Overrides(asked)).preset
        assert speed_keys_with(preset, {"train.device": "cuda"}) == (expected, True)
    on_gpu = Overrides({"train.device": "cuda", "train.precision": "float32"})
    in_form = concise(make_plan(load_preset("fast"), on_gpu).preset)
    assert speed_keys_with(in_form, {}) == ("float32", True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_config_from_before_the_precision_key_matches_a_new_one(device):
    new = store_config(resolve({"train.device": device}))
    stored = new.to_json() | {"format": 2}
    for key in ("precision", "cuda_graph"):
        stored["train"].pop(key, None)
    old = StoredConfig.from_json(stored)
    defaults = {name: key.default for name, key in schema().items()}
    assert identity_key(old.settings, defaults) == identity_key(new.settings, defaults)
    assert store_config(restore_config(old)) == new


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.device": "gpu"}, "cpu, cuda, cuda:N or mps"),
        ({"train.device": "cuda:"}, "cpu, cuda, cuda:N or mps"),
        ({"train.engine": "torch", "model.kind": "trigram-mlp"}, "numba engine only"),
    ],
)
def test_an_impossible_choice_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)


def test_a_torch_run_never_follows_the_free_cores():
    assert store_config(resolve({})).threads is None
    assert store_config(resolve({"train.engine": "torch"})).threads == 1
    assert store_config(resolve({"train.engine": "torch", "train.threads": 3})).threads == 3


def test_only_a_run_on_a_gpu_claims_its_memory(tiny):
    devices = "cpu", "cuda"
    on_cpu, on_gpu = check_runs([resolve(tiny | {"train.device": name}) for name in devices])
    assert on_cpu.device_memory == 0 < on_gpu.device_memory


def test_listing_a_preset_imports_no_engine():
    code = (
        "import sys; from agpt_core.experiment.catalogue import list_preset; "
        f"print(len(list_preset({str(LSTM)!r}).plan.runs), {{'torch', 'numba'}} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "6 set()\n"


def test_a_missing_extra_is_named(tiny, tmp_path):
    """Python takes a module that is None as one that is not installed."""
    hiding = "import sys; sys.modules['torch'] = None"
    (tmp_path / "sitecustomize.py").write_text(hiding, encoding="utf-8")
    without = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    for command in (
        ["run", LSTM],
        ["train", tiny["corpus.source"], *sets({"train.engine": "torch"})],
    ):
        said = agpt(*command, status=2, environment=without)
        assert "Install the torch extra" in " ".join((said.stdout + said.stderr).split())


def test_the_rate_and_the_gradients_norm_are_stored_and_exported(store, tiny):
    recipe = {"train.steps": 10, "train.lr": 1e-7, "train.warmup": 0.2}
    (run,) = control.wait(store, queue(store, tiny | recipe))
    points = json.loads(agpt("export", run.id, "--what", "curves", "--format", "json").stdout)
    curves = {"lr": [], "gradient_norm": []}
    for point in points:
        curves.get(point["curve"], []).append(point["value"])
    shares = [0.5, 1, *(1 - np.arange(8) / 8)]
    np.testing.assert_allclose(curves["lr"], 1e-7 * np.array(shares), rtol=1e-6)
    assert len(curves["gradient_norm"]) == 10
    assert min(curves["gradient_norm"]) > 0


def test_the_architectures_have_equal_parameters():
    runs = make_plan(load_preset("architectures")).runs
    counts = [Transformer(run.config.model, 65).parameter_count for run in runs[:8]]
    assert len({run.arm for run in runs}) == 8
    np.testing.assert_allclose(counts, counts[0], rtol=0.002)
