"""Time every command, call of the Python API and screen, on a small input and on a large one.

It stops at once if one of them has no row. Run it twice, since kernels compile the first time.
"""

import argparse
import contextlib
import inspect
import os
import pkgutil
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from unittest import mock

import typer
from textual.screen import Screen

import agpt_core
import agpt_tui.screens
from agpt_core.evaluation.protocols import score
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import load_preset
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.models.generation import generate
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.curves import Curves
from agpt_core.runs.store import Store
from agpt_core.studies import Study
from agpt_core.synthesis.methods import WrapOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.wrap import wrap
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.trained import TrainedModel
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from agpt_core.trie.radix import build_trie
from agpt_tui.cli.main import app
from benchmarks.peers import machine
from benchmarks.terminal import opened_tui
from benchmarks.timing import shown
from benchmarks.workloads import LARGE, SMALL, Workload

Timings = Iterator[tuple[str, float]]
_ROOT = Path(__file__).parent.parent
_PRETRAINED = "hf:distilbert/distilgpt2"

# In order: later ones use what earlier ones made.
COMMANDS = (
    "--help",
    "presets",
    "data",
    "inspect book.txt",
    "inspect book.jsonl",
    "build book.txt",
    "sample book.txt --tokens {characters} --out sample.txt",
    "train book.jsonl --steps {steps} --name rows",
    "run study.toml --name pair",
    "extend pair --seeds 3",
    "try study.toml --set train.lr=1e-4",
    "history study.toml",
    "confirm study.toml --seeds 11,12",
    "tune study.toml --space train.lr=1e-3..1e-1:log --trials {few} --set train.steps=10",
    "eval rows book.txt --protocol whole",
    "eval rows --pairs pairs.jsonl",
    "generate rows --tokens {tokens}",
    "lens rows",
    "runs",
    "runs --best",
    "show rows",
    "compare sweep",
    "diff sweep pair",
    "note sweep Noted.",
    "checkout rows --out checkout",
    "export rows --out model.safetensors",
    "export sweep --out table.csv",
    "export sweep --what curves --out curves.png",
    "export sweep --out sweep.agpt",
    "rm sweep --yes",
    "import sweep.agpt",
    "run study.toml --set train.steps=1000000 --name long --detach",
    "stop long",
    "resume long --detach",
    "rm long --yes",
    "cache",
    "cache clear",
    "bench attention --max-length {context}",
)
MODELS = {
    "plain": "",
    "counted": "--set model.prior=7 --set model.recent=4096",
    "words": "--set corpus.tokenizer=word --set model.contexts=words",
    "n-gram": "--set model.kind=ngram --set model.order=7",
    "geometric": "--set model.kind=graph-attention --set model.attention=geometric",
    "PyTorch": f"--plugin '{_ROOT}/docs/examples/lstm.py' --set model.kind=lstm",
}
# A screen's class, the keys that lead to it, and words that show that it has its content.
SCREENS = (
    ("PresetsScreen", "", "agpt run quickstart"),
    ("FormScreen", "e", "add arm"),
    ("Complete", "s", "model."),
    ("MonitorScreen", "\x1b \x1b 2", "study"),
    ("CompareScreen", "3", "verdict"),
    ("ExportChooser", "e", "bundle"),
    ("TrieScreen", "\x1b 4", "D*"),
    ("GenerateScreen", "5", "rompt"),
    ("LensScreen", "6", " nats "),
    ("BestScreen", "7", "rows, best"),
    ("RunScreen", "\r", "train.lr"),
    ("HistoryDialog", "h", "undecided"),
    ("DiffView", "d", "train.lr"),
    ("Bench", "\x1b \x1b b", "geometric"),
)


def first_run(work: Workload) -> Timings:
    """What a newcomer waits for. It has one size."""
    if work.size == SMALL:
        with mock.patch.dict(os.environ, AGPT_KERNELS=str(Path("kernels").absolute())):
            yield "`agpt run quickstart`, nothing compiled", work.agpt("run quickstart")


def commands(work: Workload) -> Timings:
    work.fill_store()
    for command in COMMANDS:
        brief = re.sub(r" --(set|name|space|seeds|max-length|tokens|steps|trials) \S+", "", command)
        yield f"`agpt {brief}`", work.agpt(command)
        if command.startswith("resume"):
            work.agpt("stop long")


def models(work: Workload) -> Timings:
    for kind, settings in MODELS.items():
        steps = "" if kind == "n-gram" else "--steps {steps}"
        yield f"{kind}: `train`", work.agpt(f"train book.txt {steps} {settings} --name model")
        yield f"{kind}: `eval`", work.agpt("eval model book.txt --protocol whole")
        yield f"{kind}: `generate`", work.agpt("generate model --tokens {tokens}")


def pretrained(work: Workload) -> Timings:
    yield (
        "distilgpt2: `eval`, which converts it first",
        work.agpt(f"eval {_PRETRAINED} excerpt.txt"),
    )
    yield "distilgpt2: `generate`", work.agpt(f"generate {_PRETRAINED} --tokens {{few}}0")


def _calls(work: Workload) -> Iterator[str]:
    """Makes each call, and then gives its name."""
    size = work.size
    study = agpt_core.run("study.toml", wait=False, progress=False)
    yield "run"
    study.wait(progress=False)
    yield "Study.wait"
    study.resume(progress=False)
    yield "Study.resume"
    sweep = agpt_core.open_study("sweep")
    yield "open_study"
    for name in ("table", "runs", "curves"):
        getattr(sweep, name)()
        yield f"Study.{name}"
    for step in range(size.tokens):
        agpt_core.log("step", step)
    yield "log"

    store = Store()
    preset = load_preset("study.toml")
    yield "load_preset"
    plan = make_plan(preset, Overrides(seeds=(1,)))
    yield "make_plan"
    launched = control.launch(store, plan)
    yield "control.launch"
    (run,) = control.wait(store, launched)
    yield "control.wait"
    compare(store.runs(sweep.id))
    yield "compare"
    Curves(store, run.id).read()
    yield "Curves.read"
    read_checkpoint(run.folder / "model.safetensors").model()
    yield "read_checkpoint"

    corpus = load_corpus(CorpusOptions(source="book.txt"))
    yield "load_corpus"
    source = Source(build_trie(corpus.train_tokens, depth=32), corpus.tokenizer)
    yield "build_trie"
    sample = wrap(source, WrapOptions()).sample(size.characters, seed=42)
    yield "wrap"
    options = TransformerOptions(norm="rms", mlp="swiglu", bias=False)
    model = Transformer(options, corpus.tokenizer.size)
    model.initialize(42, "scaled")
    Trainer(model, sample.tokens, TrainOptions(steps=size.steps), seed=42).run()
    yield "Trainer.run"
    score(model, corpus)
    yield "score"
    "".join(generate(model, corpus.tokenizer, "The ", tokens=size.tokens))
    yield "generate"

    trained = agpt_core.load("llama")
    yield "load"
    tokens = trained.encode(work.excerpt)
    yield "TrainedModel.encode"
    for name, *arguments in (
        ("decode", tokens),
        ("score", work.text[: size.characters // 10]),
        ("score_pairs", "pairs.jsonl"),
        ("generate", "The ", size.tokens),
        ("to_torch",),
        ("export_hf", tempfile.mkdtemp(dir=".")),
    ):
        getattr(trained, name)(*arguments)
        yield f"TrainedModel.{name}"


def python(work: Workload) -> Timings:
    work.fill_store()
    llama = "--set model.norm=rms --set model.mlp=swiglu --set model.bias=false"
    work.agpt(f"train book.txt --steps 1 {llama} --name llama")
    if work.size == SMALL:  # this pass imports what they need, which the commands' rows count
        _check_rows("call", _documented_calls(), set(_calls(work)))
    began = time.perf_counter()
    for name in _calls(work):
        yield f"`{name}()`", time.perf_counter() - began
        began = time.perf_counter()


def screens(work: Workload) -> Timings:
    """In a real terminal, from a key until the screen is complete."""
    work.fill_store()
    work.agpt("run study.toml --sweep train.lr=0.01,0.02")
    with opened_tui() as terminal:
        for name, keys, words in SCREENS:
            *earlier, last = keys.split(" ")
            for key in earlier:
                terminal.press(key)
                terminal.idle(0.4)
            terminal.press(last)
            seconds = terminal.seconds_until(words) + terminal.seconds_until_still()
            yield f"TUI: {name.removesuffix('Screen')}", seconds


PARTS: dict[str, Callable[[Workload], Timings]] = {
    part.__name__: part for part in (first_run, commands, models, pretrained, python, screens)
}


def _documented_calls() -> set[str]:
    """The package's functions, their results' methods, and what the manual's examples import."""
    calls = {name for name, _ in inspect.getmembers(agpt_core, inspect.isfunction)}
    for kind in (Study, TrainedModel):
        methods = [name for name, member in vars(kind).items() if inspect.isfunction(member)]
        calls |= {f"{kind.__name__}.{name}" for name in methods if not name.startswith("_")}
    manual = (_ROOT / "docs/python.md").read_text(encoding="utf-8")
    for module, names in re.findall(r"^from (agpt_core(?!\.plugins)\S*) import (.+)", manual, re.M):
        members = vars(import_module(module))
        calls |= {name for name in names.split(", ") if inspect.isfunction(members.get(name))}
    return calls


def _screen_classes() -> set[str]:
    found = set()
    for info in pkgutil.iter_modules(agpt_tui.screens.__path__, "agpt_tui.screens."):
        for name, kind in inspect.getmembers(import_module(info.name), inspect.isclass):
            if issubclass(kind, Screen) and kind.__module__ == info.name:
                found.add(name)
    return found - {"LabScreen"}


def _check_rows(what: str, existing: set[str], timed: set[str]) -> None:
    if missing := existing - timed:
        raise SystemExit(f"No row times the {what} {', '.join(sorted(missing))}. Add one.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.everything", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    names = set(typer.main.get_command(app).commands)
    _check_rows("command", names, {command.split()[0] for command in COMMANDS})
    _check_rows("screen", _screen_classes(), {name for name, *_ in SCREENS})
    print(f"{machine()}\n\n| Work | Small | Large |\n|---|---:|---:|")
    for part in parts:
        timings = []
        for size in (SMALL, LARGE):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                os.environ["AGPT_HOME"] = str(Path(folder, "home"))
                timings.append(dict(PARTS[part](Workload(size))))
        small, large = timings
        for work, seconds in small.items():
            print(
                f"| {work} | {shown(seconds)} | {shown(large[work]) if large else ''} |", flush=True
            )


if __name__ == "__main__":
    main()
