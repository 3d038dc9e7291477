"""Runs in words and tables, the same in the CLI and the TUI."""

from collections.abc import Sequence
from statistics import fmean

from agpt_core.base.printable import counted, format_duration
from agpt_core.base.tables import Columns, Shown, Table, filled_table
from agpt_core.experiment.metrics import LOSSES, Metrics
from agpt_core.runs.comparison.labels import run_label
from agpt_core.runs.store.records import Run, Wait
from agpt_core.text.sources import short_name

_MIN_SECONDS_FOR_ETA = 0.5
_START_SECONDS = 1


def seconds_left(run: Run) -> float | None:
    """The estimated training time left, once there is enough progress to extrapolate from."""
    spent = run.seconds.get("train", 0)
    is_training = run.state == "running" and run.stage == "train"
    if not is_training or run.progress <= 0 or spent < _MIN_SECONDS_FOR_ETA:
        return None
    return spent * (1 - run.progress) / run.progress


def experiment_seconds_left(runs: Sequence[Run]) -> float | None:
    """A queued run is taken to last as long as others of its arm did, or else as the average."""
    by_arm = _seconds_by_arm(runs)
    running = [run for run in runs if run.state == "running"]
    if not by_arm or not running:
        return None
    typical = fmean(by_arm.values())
    total = 0.0
    for run in runs:
        is_nearly_done = run.state == "running" and run.stage == "eval"
        if run.is_active and not is_nearly_done:
            total += seconds_left(run) or by_arm.get(run.arm, typical)
    longest = max(seconds_left(run) or 0 for run in running)
    return max(total / len(running), longest)


def _seconds_by_arm(runs: Sequence[Run]) -> dict[str, float]:
    durations: dict[str, list[float]] = {}
    for run in runs:
        left = 0 if run.state == "done" else seconds_left(run)
        if left is not None:
            so_far = sum(seconds for stage, seconds in run.seconds.items() if stage != "compile")
            durations.setdefault(run.arm, []).append(_START_SECONDS + so_far + left)
    return {arm: fmean(seconds) for arm, seconds in durations.items()}


PROTOCOL_NAMES = {
    "heldout": "held-out text",
    "validation": "validation slice",
    "whole": "whole text",
    "published": "published protocol: a training-set score",
}
SEEN_MEANINGS = {
    "seen": "seen: the training data included {}",
    "unseen": "unseen: the training data did not include {}",
    "unknown": "unknown: the training data may have included {}",
}
VALIDATION_NOTE = "The validation slice and the held-out text differ, so compare within each."
REPEATED = "repeats earlier text, and is scored"
VERBATIM = "occurs verbatim in the training data"
ENVIRONMENT_LOST = (
    "lost: its launcher's processes had died, so it ran with another shell's variables and limits"
)


def scored_on(run: Run) -> str:
    protocol = PROTOCOL_NAMES[run.metrics.protocol or ""]
    return f"{short_name(run.config.scored_corpus)}, {protocol}"


def run_name(run: Run) -> str:
    """The run's name, or else its experiment's."""
    return run.name or run.experiment_name


def run_note(run: Run) -> str:
    """The experiment's note, then the run's."""
    return "\n".join(filter(None, [run.experiment_remark, run.remark]))


def run_result(run: Run, *, brief: bool = False) -> str:
    """The run's headline figure."""
    metrics = run.metrics
    if metrics.ppl is not None:
        result = f"ppl {metrics.ppl:.2f} {metrics.seen}"
        if metrics.protocol == "validation":
            return f"validation {result}"
        if metrics.protocol == "published" and not brief:
            result += " (published protocol)"
        return result
    if run.state == "pruned":
        return f"far behind at step {metrics.steps or 0:,}"
    if metrics.density is not None:
        return f"density {metrics.density:.1f}"
    if metrics.radix_count is not None:
        return f"{metrics.radix_count:,} nodes"
    return ""


def run_activity(run: Run) -> str:
    """What it waits for, or what its stage is doing."""
    if run.waiting_for is Wait.MEMORY:
        return f"waiting for {run.memory_estimate / 1e6:,.0f} MB of free memory"
    if run.waiting_for is Wait.DEVICE_MEMORY:
        return f"waiting for {run.device_memory_estimate / 1e6:,.0f} MB on {run.config.device}"
    if run.waiting_for is Wait.DEVICE:
        return f"waiting for a worker with {run.config.device}"
    if run.waiting_for:
        return f"waiting for {run.waiting_for}"
    return run.note


def run_facts(run: Run) -> dict[str, str]:
    """What it has measured so far, by heading."""
    metrics = run.metrics
    facts = {
        "name": run_name(run),
        "note": run_note(run),
        "environment": ENVIRONMENT_LOST if run.environment_lost else "",
        "corpus": run.config.corpus,
        "trie": _trie(run),
        "walk": _walk(metrics),
        "sample": _sample(metrics),
        "training": _training(metrics),
        "missed budget": missed_budget(run),
        "engine": _engine(run),
        **_score(run),
        "time": ", ".join(f"{name} {format_duration(s)}" for name, s in run.seconds.items()),
    }
    return {heading: fact for heading, fact in facts.items() if fact}


def run_resources(run: Run) -> dict[str, str]:
    facts = {}
    if run.metrics.peak_rss_mb is not None:
        facts["memory"] = f"{run.metrics.peak_rss_mb:,.0f} MB at the peak"
    if run.metrics.peak_device_mb:
        facts["device memory"] = f"{run.metrics.peak_device_mb:,.0f} MB at the peak"
    if run.cache:
        hits = sum(map(bool, run.cache.values()))
        facts["cache"] = f"{hits} of {len(run.cache)} entries were cache hits"
    return facts


def _trie(run: Run) -> str:
    metrics = run.metrics
    if metrics.radix_count is None:
        return ""
    d_star = metrics.d_star or f"beyond {run.config.settings['trie.depth']}"
    return (
        f"{metrics.radix_count:,} nodes, {metrics.total_edge_chars:,} edge chars, "
        f"{metrics.caps:,} caps (leaves), D* {d_star}"
    )


def _walk(metrics: Metrics) -> str:
    if metrics.density is None:
        return ""
    return f"density {metrics.density:.1f}, {metrics.routed_share:.1%} of transitions routed"


def _sample(metrics: Metrics) -> str:
    if metrics.copied_length is None:
        return ""
    shares = {2: metrics.real_2grams, 4: metrics.real_4grams, 8: metrics.real_8grams}
    real = [f"{share:.1%} of {size}-grams" for size, share in shares.items() if share is not None]
    return (
        f"{metrics.tokens:,} tokens, copied {metrics.copied_length:.1f} at a time; "
        f"real: {', '.join(real)}"
    )


def _training(metrics: Metrics) -> str:
    if metrics.steps is None:
        return ""
    words = f"{metrics.parameters:,} parameters, {metrics.steps:,} steps"
    if metrics.ms_per_step is not None:
        words += f" at {metrics.ms_per_step:.2f} ms"
    words += f", {metrics.consumed_share:,.2f} passes over the text"
    if metrics.best_step:
        words += f", best at step {metrics.best_step:,}"
    return words


_BUDGET_TOLERANCE = 0.2


def missed_budget(run: Run) -> str:
    """As in "took 14 s of 10 s", if its steps took much more or less than `train.seconds`."""
    metrics = run.metrics
    used = metrics.budget_used
    if used is None or abs(used - 1) <= _BUDGET_TOLERANCE:
        return ""
    if used < 1 and (metrics.steps or 0) < (metrics.budgeted_steps or 0):
        return ""  # it is still training, or it stopped early
    budget = run.config.settings["train.seconds"]
    return f"took {used * budget:,.2f} s of {budget:,g} s"


def _engine(run: Run) -> str:
    """Empty for the default engine and precision."""
    metrics, settings = run.metrics, run.config.settings
    if settings.get("train.engine") != "torch" or not metrics.device:
        is_mixed = settings.get("train.precision") == "mixed" and metrics.precision
        return f"numba, {metrics.precision}" if is_mixed else ""
    parts = f"PyTorch on {metrics.device}", metrics.precision, metrics.step_mode
    return ", ".join(filter(None, parts))


def _score(run: Run) -> dict[str, str]:
    metrics = run.metrics
    if metrics.ppl is None:
        return {}
    facts = {
        "score": f"perplexity {metrics.ppl:.4f}, NLL {metrics.nll:.4f}, "
        f"{metrics.bpc:.4f} bits per character"
        + ("" if metrics.bpb is None else f", {metrics.bpb:.4f} per byte"),
        "scored on": f"{metrics.positions:,} tokens of {scored_on(run)}",
        "text": SEEN_MEANINGS[metrics.seen or "unknown"].format("the scored text"),
    }
    for name, metric in metrics.score_metrics().items():
        if metric not in LOSSES:
            facts.setdefault(name, f"{metrics[name]:.4f}, {metric.direction}")
    if metrics.reach is not None:
        facts["reach"] = f"a prediction uses at most {metrics.reach:,} earlier tokens"
    if metrics.left_out:
        facts["left out"] = left_out(metrics)
    if metrics.repeated_share:
        facts["repeats"] = f"{metrics.repeated_share:.1%} of it {REPEATED}"
    if metrics.verbatim_share:
        facts["verbatim"] = f"{metrics.verbatim_share:.1%} of it {VERBATIM}"
    return facts


def left_out(metrics: Metrics) -> str:
    lacking = metrics.lacking or 0
    words = metrics.oov_words or 0
    repeated = (metrics.left_out or 0) - lacking - words
    clauses = []
    if repeated:
        clauses.append(f"{counted(repeated, 'token')} in repeats of earlier text")
    if words:
        clauses.append(f"{counted(words, 'word')} that the vocabulary lacks")
    if lacking:
        clauses.append(f"{counted(lacking, 'character')} that the model lacks")
    return ", and ".join(clauses)


_LONGEST_NOTE = 60


def run_table(runs: Sequence[Run], *, with_progress: bool = True) -> Table:
    columns: Columns[Run] = {
        "id": lambda run: run.id,
        "name": run_name,
        "corpus": lambda run: short_name(run.config.corpus),
        "arm and seed": run_label,
        "state": lambda run: Shown(run.state, status=run.state),
        "result": lambda run: _result(run) if with_progress or not run.is_active else "",
        "on validation": lambda run: f"ppl {run.metrics.ppl:.2f}" if _is_validated(run) else "",
        "note": _opening_of_note,
    }
    notes = [VALIDATION_NOTE] if any(map(_is_validated, runs)) else []
    return filled_table("Runs", columns, runs, notes)


def _is_validated(run: Run) -> bool:
    return run.has_score and run.metrics.protocol == "validation"


def _result(run: Run) -> str:
    if _is_validated(run):
        return ""
    if run.state == "running":
        return f"{run.stage} {run.progress:.0%}"
    return run.error or run_activity(run) or run_result(run)


def _opening_of_note(run: Run) -> str:
    note = " ".join(run_note(run).split())
    return note if len(note) <= _LONGEST_NOTE else note[: _LONGEST_NOTE - 1] + "…"
