"""`hf:NAME`: models of `transformers`, scored, sampled and fine-tuned."""

import json
import os
import shutil
import sys
import tomllib

import numpy as np
import pytest

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace, json_array, json_value
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import make_plan, without_recipe_defaults
from agpt_core.experiment.presets import Preset, load_preset
from agpt_core.experiment.pretrained import pretrained_checkpoint, starts_from_original
from agpt_core.experiment.workspaces import RunWorkspace, Stopped
from agpt_core.lens.comparison import Lens
from agpt_core.lens.subjects import open_subject, whole_text
from agpt_core.models.checkpoint import CHECKPOINT_FILE, Checkpoint, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.reports.pinned import runs_preset
from tests.support import ROOT, TINY, agpt_json, prose, run_here, weights
from tests.support.hf import CONTEXT, byte_level, plain_bits, plain_model, save_model
from tests.support.in_process import execute, start_no_process

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

DISTILGPT2 = "distilbert/distilgpt2"
TEXT = prose(400, seed=3) + " Café 三國 🦩\n"
LLAMA = {
    "model_type": "llama",
    "intermediate_size": 32,
    "bos_token_id": 1,
    "vocab_size": 448,  # padded beyond its tokenizer
    "saving": {"max_shard_size": "20KB"},
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny-gpt2")


@pytest.fixture
def copy(gpt2, tmp_path):
    return shutil.copytree(gpt2, tmp_path / "copy")


def edit_config(folder, **keys):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | keys), encoding="utf-8")


def on(corpus, model, steps=0, **more):
    return {"corpus.source": str(corpus), "model.init": f"hf:{model}", "train.steps": steps} | more


@pytest.mark.parametrize("keys", [{}, LLAMA], ids=["gpt2", "llama"])
def test_scores_and_greedy_text_are_those_of_transformers(tmp_path, keys):
    folder = save_model(tmp_path / "model", **keys)
    theirs = plain_model(folder)
    bpb = plain_bits(theirs, byte_level().encode(TEXT).ids, CONTEXT) / len(TEXT.encode())
    ours = agpt_core.load("hf:model")
    assert ours.score(TEXT).bpb == pytest.approx(bpb, rel=1e-5)
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    whole = on(tmp_path / "text.txt", folder) | {"eval.protocol": "whole"}
    metrics = run_here(whole, tmp_path / "run").metrics
    assert (metrics.bpb, metrics.seen) == (pytest.approx(bpb, rel=1e-5), "unknown")

    tokens = [theirs.config.bos_token_id, *ours.encode("The")]
    first = len(tokens)
    for _ in range(20):
        tokens.append(int(theirs(torch.tensor([tokens])).logits[0, -1].argmax()))
    expected = ours.decode(tokens[first:]).rstrip("\ufffd")
    assert ours.generate("The", 20, temperature=0).rstrip("\ufffd") == expected


def test_generation_reads_each_token_once_until_the_context_is_full(gpt2):
    model = agpt_core.load(f"hf:{gpt2}").model
    read = []
    embedding = model.module.network.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    decoder = model.decoder()
    tokens = np.arange(CONTEXT + 3, dtype=np.uint16)
    logits = [decoder.feed(tokens[place : place + 1]) for place in range(len(tokens))]
    assert read == [1] * CONTEXT + [CONTEXT // 2 + 1, 1, 1]
    window = torch.tensor(tokens[CONTEXT // 2 :].astype(int))[None]
    np.testing.assert_allclose(logits[-1], plain_model(gpt2)(window).logits[0, -1].data, atol=1e-4)


def test_fine_tuning_helps_resumes_and_needs_the_original_no_more(
    copy, corpus, tmp_path, home, monkeypatch
):
    before = run_here(on(corpus, copy), tmp_path / "before").metrics
    tuning = on(corpus, copy, steps=12)
    after = run_here(tuning, tmp_path / "after").metrics
    assert after.nll < before.nll
    assert (after.seen, after.scored_sha256) == ("unknown", before.scored_sha256)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        at_step_5 = property(lambda workspace: ("train", 5) in drawn, lambda *_: None)
        drawn = set()
        patch.setattr(RunWorkspace, "curve", lambda _, name, step, __: drawn.add((name, step)))
        patch.setattr(RunWorkspace, "stop_wanted", at_step_5, raising=False)
        run_here(tuning, tmp_path / "resumed")
    assert read_checkpoint(tmp_path / "resumed" / CHECKPOINT_FILE).description.metrics["steps"] == 5
    run_here(tuning, tmp_path / "resumed")
    assert weights(tmp_path / "resumed") == weights(tmp_path / "after")

    shutil.rmtree(copy)
    shutil.rmtree(home)
    tuned = str(tmp_path / "after" / CHECKPOINT_FILE)
    again = run_here(tuning | {"model.init": tuned, "train.steps": 0}, tmp_path / "again").metrics
    assert (again.nll, again.seen) == (pytest.approx(after.nll), "unknown")
    assert agpt_core.load(tuned).to_torch()(torch.tensor([[1, 2]])).shape == (1, 2, 400)


def test_a_time_budget_fine_tunes_from_the_pretrained_weights(gpt2, corpus, tmp_path):
    timed = run_here(on(corpus, gpt2) | {"train.seconds": 0.05}, tmp_path / "timed").metrics
    run_here(on(corpus, gpt2, steps=timed.budgeted_steps), tmp_path / "counted")
    assert weights(tmp_path / "timed") == weights(tmp_path / "counted")


def test_the_defaults_are_those_for_fine_tuning(gpt2, corpus):
    def plan(**more):
        return make_plan(Preset(name="test", settings=on(corpus, gpt2, 5) | more))

    config = plan().runs[0].config
    assert (config.train.optimizer, config.train.lr) == ("adamw", 5e-5)
    assert (config.model.seq_len, config.train.engine, plan().notes) == (CONTEXT, "torch", [])
    assert "undo a model's pretraining" in plan(**{"train.lr": 0.02}).notes[0]
    stored = without_recipe_defaults(plan(**{"train.batch_size": 8}).preset)
    assert make_plan(stored).runs[0].config.train.batch_size == 8
    with pytest.raises(InputError, match=f"at most this model's own {CONTEXT}"):
        plan(**{"model.seq_len": CONTEXT + 1})
    with pytest.raises(InputError, match="needs a pretrained model"):
        make_plan(Preset(name="test", settings={"model.kind": "hf"}))


def test_it_is_a_fixed_arm_that_a_run_keeps(copy, corpus, store, monkeypatch):
    start_no_process(monkeypatch)
    arms = {"ours": {"settings": TINY}, "fixed": {"settings": on(corpus, copy)}}
    preset = Preset(
        name="beside",
        settings={"corpus.source": str(corpus)},
        arms=arms,
        seeds=[1, 2, 3],
        baseline="fixed",
    )
    queued = control.launch(store, make_plan(preset))
    shutil.rmtree(copy)
    shutil.rmtree(Cache(store.home).folder)
    runs = [execute(store, run) for run in queued]
    (ranking,) = compare(runs, baseline="fixed").rankings
    found = {g.arm: (len(g.runs), g.first.metrics.seen, g.verdict) for g in ranking.groups}
    assert found == {"fixed": (1, "unknown", "baseline"), "ours": (3, "unseen", "better")}
    assert ranking.metric.name == "bpb"


def test_a_fine_tuned_checkpoint_is_one_random_draw(gpt2, corpus, tmp_path):
    def is_original(init):
        plan = make_plan(Preset(name="test", settings=on(corpus, gpt2) | {"model.init": init}))
        return starts_from_original(used_settings(plan.runs[0].config))

    run_here(on(corpus, gpt2, 1), tmp_path / "tuned")
    assert is_original(f"hf:{gpt2}")
    assert not is_original(str(tmp_path / "tuned" / CHECKPOINT_FILE))


def test_the_lens_shows_its_losses(gpt2, store, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    subject = open_subject(store, f"hf:{gpt2}")
    lens = Lens(subject, None, whole_text(subject, "text.txt"), Workspace())
    expected = agpt_core.load(f"hf:{gpt2}").score(TEXT).nll
    np.testing.assert_allclose(lens.losses().nll, expected, atol=1e-5)


def test_a_changed_folder_is_converted_anew(copy):
    first = pretrained_checkpoint("hf:copy")
    assert pretrained_checkpoint(f"hf:{copy}") == first
    edit_config(copy, layer_norm_epsilon=0.1)
    assert pretrained_checkpoint("hf:copy") != first


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def test_a_downloaded_model_needs_no_network_and_its_commit_is_pinned(
    offline, gpt2, corpus, tmp_path, store, monkeypatch
):
    with pytest.raises(InputError, match=r"Cannot download config.json of hf:some/model.*network"):
        agpt_core.load("hf:some/model")
    commit = "ab" * 20
    repository = tmp_path / "hub" / "models--some--model"
    shutil.copytree(gpt2, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit, encoding="utf-8")
    start_no_process(monkeypatch)
    (run,) = control.launch(store, make_plan(Preset(name="a", settings=on(corpus, "some/model"))))
    assert run.config.settings["model.pretrained"] == f"some/model@{commit}"
    pinned = tomllib.loads(runs_preset(store.experiment(run.experiment), [run]))["model"]["init"]
    assert pinned == f"hf:some/model@{commit}"
    assert str(pretrained_checkpoint(pinned)) == run.config.init


def test_listing_a_preset_fetches_nothing(offline):
    plan = make_plan(load_preset(str(ROOT / "docs/examples/pretrained.toml")), run_plugins=False)
    assert [run.arm for run in plan.runs].count("distilgpt2") == 1


def test_an_unknown_name_is_explained(offline, monkeypatch):
    def not_found(*_, **__):
        raise hub.errors.RepositoryNotFoundError.__new__(hub.errors.RepositoryNotFoundError)

    for name in ("hf:", "hf:a/b/c"):
        with pytest.raises(InputError, match="no such model"):
            agpt_core.load(name)
    with pytest.raises(InputError, match="There is no folder"):
        agpt_core.load("hf:./missing")
    monkeypatch.setattr(hub, "hf_hub_download", not_found)
    with pytest.raises(InputError, match=r"hf:some/typo is not a folder, and .* no such model"):
        agpt_core.load("hf:some/typo")


def test_a_missing_extra_is_named(gpt2, monkeypatch):
    converted = pretrained_checkpoint(f"hf:{gpt2}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    for model in (f"hf:{gpt2}", converted):
        with pytest.raises(InputError, match=r"needs the package transformers.*\[hf\]"):
            agpt_core.load(model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
        ({"architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "never runs a model's own"),
        ({"n_layer": 3}, "it lacks 12 of its weights"),
        ({"n_embd": 32}, "transformers cannot load"),
        ({"vocab_size": 70_000}, "70,000 tokens, past the limit of 65,000"),
        ({"vocab_size": 300}, "its model only 300"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"model_type": None, "architecture": "resnet18"}, "an image model of timm"),
        ({"model_type": "fuyu", "text_config": {"model_type": "timm_wrapper"}}, "of timm"),
        ({"model_type": "gemma3n", "vision_config": {"model_args": {}}}, "of timm"),
    ],
)
def test_an_unfit_model_is_refused(copy, home, keys, message):
    edit_config(copy, **keys)
    with pytest.raises(InputError, match=message):
        agpt_core.load("hf:copy")
    assert not Cache(home).entries()


def test_an_adapter_is_refused_with_or_without_its_base_model(copy):
    pretrained_checkpoint("hf:copy")
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "some/model"}
    (copy / "adapter_config.json").write_text(json.dumps(adapter), encoding="utf-8")
    with pytest.raises(InputError, match="has a peft adapter"):
        agpt_core.load("hf:copy")
    (copy / "config.json").unlink()
    with pytest.raises(InputError, match="has a peft adapter"):
        agpt_core.load("hf:copy")


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    save_model(tmp_path / "encoder", "bert", intermediate_size=32)
    with pytest.raises(InputError, match="it sees future tokens"):
        agpt_core.load("hf:encoder")


def test_only_safetensors_are_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="no weights as safetensors"):
        agpt_core.load("hf:copy")
    index = {"weight_map": {"wte.weight": "pytorch_model.bin"}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    with pytest.raises(InputError, match="no weights as safetensors"):
        agpt_core.load("hf:copy")


def test_neither_a_folder_nor_a_checkpoint_chooses_code(offline, gpt2, copy, tmp_path):
    ran = tmp_path / "ran"
    (copy / "own.py").write_text(f"open({str(ran)!r}, 'w')", encoding="utf-8")
    naming_code = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "some/kernel",
        "_attn_implementation_internal": "some/kernel",
        "_name_or_path": str(copy),
    }
    edit_config(copy, **naming_code)
    original = agpt_core.load(f"hf:{gpt2}")
    tensors = dict(original.checkpoint.tensors)
    tensors["config"] = json_array(json_value(tensors["config"]) | naming_code)
    Checkpoint(original.checkpoint.description, tensors).save(tmp_path / "edited.safetensors")
    for name in ("hf:copy", "edited.safetensors"):
        assert agpt_core.load(name).score(TEXT).bpb == original.score(TEXT).bpb
    assert not ran.exists()


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(offline, gpt2):
    assert not agpt_core.load(f"hf:{gpt2}").model.module.network.use_kernels


def test_no_model_fetches_a_kernel_of_its_own(offline, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "rwkv", "rwkv")
    for needed in ("ninja", "torch_cuda", "kernels"):
        module = "transformers.models.rwkv.modeling_rwkv"
        monkeypatch.setattr(f"{module}.is_{needed}_available", lambda: True)
    asked = []
    fetch = "transformers.integrations.hub_kernels.get_kernel"
    monkeypatch.setattr(fetch, lambda name, **_: asked.append(name))
    bpb = agpt_core.load("hf:rwkv").score(TEXT).bpb
    assert not asked
    bits = plain_bits(plain_model(folder), byte_level().encode(TEXT).ids, CONTEXT)
    assert bpb == pytest.approx(bits / len(TEXT.encode()), rel=1e-5)
    assert asked  # as transformers does on its own


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_config_cannot_name_a_repository_to_look_up(offline, copy, monkeypatch, is_nested):
    asked = []
    monkeypatch.setattr(hub.HfApi, "repo_exists", lambda _, name: asked.append(name))
    keys = {"model_type": "dpt", "backbone": "some/repository"}
    edit_config(copy, **{"model_type": "fuyu", "text_config": keys} if is_nested else keys)
    with pytest.raises(InputError):
        agpt_core.load("hf:copy")
    assert not asked


@pytest.mark.slow
def test_distilgpt2_by_name_scores_as_in_transformers_and_fine_tunes(tmp_path):
    try:
        pretrained_checkpoint(f"hf:{DISTILGPT2}")
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {DISTILGPT2}: {error.message}")
    text = "The keeper rowed out at dawn, and the heron watched him from the reeds. Café 三國.\n"
    (tmp_path / "text.txt").write_bytes(text.encode())
    tokens = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(text).input_ids
    bpb = plain_bits(plain_model(DISTILGPT2), tokens, 1024) / len(text.encode())
    run = agpt_json("eval", f"hf:{DISTILGPT2}", "text.txt")
    assert run["metrics"]["bpb"] == pytest.approx(bpb, rel=1e-4)
    assert run["metrics"]["seen"] == "unknown"

    (tmp_path / "prose.txt").write_bytes(prose(3000).encode())
    short = {"model.seq_len": 64}
    before = run_here(on(tmp_path / "prose.txt", DISTILGPT2, 0, **short), tmp_path / "before")
    after = run_here(on(tmp_path / "prose.txt", DISTILGPT2, 4, **short), tmp_path / "after")
    assert after.metrics.nll < before.metrics.nll
