"""A preset's description: its question, corpus, cost and arms."""

import shlex

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from agpt_core.base.printable import counted
from agpt_core.experiment.catalogue import (
    Listing,
    about,
    corpora_at_hand,
    corpus_status,
    distinctions,
)
from agpt_core.experiment.config import FileText, RunConfig, WalkedText
from agpt_core.experiment.plan import Plan
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.settings import plugin_label
from agpt_core.synthesis.methods import NO_METHOD
from agpt_tui.glossary import TERMS, meaning_of
from agpt_tui.text import literal, one_line

_SCORED_ON = {
    "heldout": "text held out from training",
    "validation": "the validation slice, which training never sees",
    "whole": "all of a text",
    "published": "its own training text, as the original study did",
}
_PLAIN_ARM = {"synth.method": NO_METHOD}
_TERMS_OF_QUESTIONS = ("trie", "wormhole", "wrap-around", "cap", "Kneser-Ney", "prior", "substrate")


def preset_line(listing: Listing, width: int, *, with_question: bool) -> Text:
    time = about(listing.seconds) if listing.seconds else ""
    name = one_line(f" {listing.name}")
    name.truncate(width - len(time) - 1, overflow="ellipsis", pad=True)
    line = Text.assemble(name, " ", (time, "dim"))
    if with_question and listing.preset and listing.preset.description:
        question = one_line(f"   {listing.preset.description}", "dim")
        question.truncate(width, overflow="ellipsis")
        line.append("\n").append(question)
    return line


def preset_card(listing: Listing) -> RenderableType:
    plan = listing.plan
    if not (plan and listing.preset):
        return literal(listing.problem, "red")
    parts: list[RenderableType] = []
    if question := plan.preset.description:
        parts.append(literal(question, "bold"))
    words = f"{question} {plan.preset.title}".casefold().replace(",", " ").replace("?", " ").split()
    for term in _TERMS_OF_QUESTIONS:
        if term.casefold() in words:
            parts.append(Text(f"{term}: {TERMS[term]}", "dim"))
    parts += ["", _facts(listing, plan)]
    if len(plan.preset.arms) > 1:
        heading = Text.assemble(("Arms", "bold"), (": the variants compared", "dim"))
        parts += ["", heading, _arms(listing.preset, plan)]
        parts += ["", Text("The settings that differ", "bold"), _keys(listing.preset)]
    return Group(*parts)


def _grid() -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")  # so that a path keeps its end
    return grid


def _facts(listing: Listing, plan: Plan) -> Table:
    preset = plan.preset
    first = plan.runs[0].config
    corpus = corpus_status(plan)
    if not all(corpora_at_hand(plan).values()):
        corpus += ": fetch it, or pick another with Edit"
    scored_on = f"nothing: it stops after {first.until}"
    if first.until == "eval":
        scored_on = _SCORED_ON[first.eval.protocol]
    runs = counted(len(plan.runs), "run")
    if len(preset.seeds) > 1:
        runs += f"; {len(preset.seeds)} random seeds"
    sweeps = [f"{key} = {', '.join(map(str, values))}" for key, values in preset.sweep.items()]
    facts = {
        "learns from": corpus,
        "scored on": scored_on,
        "makes": runs,
        "takes": f"about {about(listing.seconds)} here" if listing.seconds else "",
        "varies": "; ".join(sweeps),
        "runs code in": "\n".join(map(plugin_label, preset.plugins)),
        "command": shlex.join(["agpt", "run", listing.name]),
    }
    grid = _grid()
    for name, fact in facts.items():
        if fact:
            grid.add_row(Text(name, "dim"), literal(fact))
    return grid


def _arms(preset: Preset, plan: Plan) -> Table:
    configs = {run.arm: run.config for run in plan.runs}
    grid = _grid()
    for arm, keys in distinctions(preset).items():
        if arm not in configs:  # it is the same as another
            continue
        words = Text(_kind_of_arm(configs[arm]))
        if arm == preset.baseline:
            words.append("; the baseline")
        if keys and preset.arms[arm].settings != _PLAIN_ARM:
            words.append(literal(f" ({keys})", "dim"))
        grid.add_row(one_line(arm, "bold"), words)
    return grid


def _kind_of_arm(config: RunConfig) -> str:
    if config.until == "build":
        return "a trie of the text"
    text = "a trie's text" if isinstance(config.text, WalkedText) else "the real text"
    if isinstance(config.text, FileText):
        text = "a file"
    if config.until == "sample":
        return text
    return f"{'a network' if config.kind.neural else 'n-gram counts'}, on {text}"


def _keys(preset: Preset) -> Table:
    """The keys that differ among its arms, with their meanings."""
    names = dict.fromkeys(key for arm in preset.arms.values() for key in arm.settings)
    grid = _grid()
    for name in [*names, *preset.sweep]:
        if meaning := meaning_of(name):
            grid.add_row(Text(name.rpartition(".")[2]), Text(meaning, "dim"))
    return grid
