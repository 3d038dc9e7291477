"""Comparisons and runs as tables of words, the same in the CLI, the TUI and Markdown."""

from collections.abc import Callable, Sequence

from agpt_core.base.printable import format_duration
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.keys import format_value
from agpt_core.runs.comparison import Comparison, Group, Ranking, short_setting
from agpt_core.runs.records import Run
from agpt_core.text.sources import short_name

PROTOCOL_NAMES = {
    "heldout": "held-out text",
    "validation": "validation slice",
    "published": "published protocol: a training-set score",
}
SEEN_MEANINGS = {
    "seen": "seen: the model or its trie saw the scored text",
    "unseen": "unseen: neither the model nor its trie saw the scored text",
    "unknown": "unknown: no record says whether the model saw the scored text",
}
SEED_NOTE = "Intervals are 95% Welch and cover seed noise only. Verdicts are Holm-corrected."

Column = Callable[[Group], str]


def _shown(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _averaged(metric: str, spec: str) -> Column:
    return lambda group: _shown(group.mean(metric), spec)


def _published(group: Group) -> str:
    figure = group.published or {}
    span = (
        f" ({figure['low']:.2f}–{figure['high']:.2f})" if {"low", "high"} <= figure.keys() else ""
    )
    return _shown(figure.get("ppl"), ".2f") + span


def _table(
    title: str, columns: dict[str, Column], groups: Sequence[Group], note: str = ""
) -> Table:
    """Columns that would be empty are left out."""
    cells = {name: [column(group) for group in groups] for name, column in columns.items()}
    kept = {name: column for name, column in cells.items() if any(column)}
    rows: list[list[Cell]] = [list(row) for row in zip(*kept.values(), strict=True)]
    return Table(title=title, columns=list(kept), rows=rows, note=note)


def scored_corpus(run: Run) -> str:
    return short_name(run.config.get("eval", {}).get("corpus") or run.config["corpus"]["source"])


def score_table(ranking: Ranking) -> Table:
    groups, metric = ranking.groups, ranking.metric
    spec, labels = ".2f" if metric == "ppl" else ".3f", {group.seen for group in groups}

    def spread(group: Group) -> str:
        values = group.values(metric)
        return f"{min(values):{spec}}–{max(values):{spec}}" if len(values) > 1 else ""

    several = len({id(group.against) for group in groups if group.against}) > 1
    columns: dict[str, Column] = {
        "arm": lambda group: group.label,
        "n": lambda group: "exact" if group.is_exact else str(len(group.runs)),
        metric: _averaged(metric, spec),
        "range": spread,
        "Δ %": lambda group: _shown(group.delta_percent, "+.1f"),
        "95% interval": lambda g: "{:+.1f} to {:+.1f}".format(*g.interval) if g.interval else "",
        "verdict": lambda group: group.verdict or "",
        "against": lambda group: group.against.label if several and group.against else "",
        "text": lambda group: str(group.seen) if len(labels) > 1 else "",
        "published": _published,
    }
    notes = [
        f"Scored text {SEEN_MEANINGS[label].replace('the scored text', 'it')}."
        for label in SEEN_MEANINGS
        if label in labels
    ]
    if shares := [share for group in groups for share in group.values("verbatim_share")]:
        notes.append(f"{max(shares):.1%} of it also stands verbatim in the training part.")
    if metric == "bpc":
        notes.append("The tokenizers differ, so these are bits per character.")
    if any(group.interval for group in groups):
        notes.append(SEED_NOTE)
    title = f"{scored_corpus(ranking.first)}, {PROTOCOL_NAMES[str(ranking.protocol)]}"
    return _table(title, columns, groups, " ".join(notes))


def narrowed(table: Table) -> Table:
    """For a narrow terminal: a shorter verdict, and a published figure without its range."""

    def shorter(column: str, cell: Cell) -> Cell:
        if column == "published":
            return str(cell).partition(" (")[0]
        return "not detected" if (column, cell) == ("verdict", "no detectable difference") else cell

    return {**table, "rows": [list(map(shorter, table["columns"], row)) for row in table["rows"]]}


def cost_table(ranking: Ranking) -> Table:
    def grams(group: Group) -> str:
        shares = (group.mean(f"real_{size}grams") for size in (2, 4, 8))
        return "/".join(f"{100 * share:.0f}" for share in shares if share is not None)

    def duration(group: Group) -> str:
        seconds = group.costs()[0]
        return "cached" if seconds is None else format_duration(seconds)

    scored = ranking.protocol is not None
    columns: dict[str, Column] = {
        "arm": lambda group: group.label,
        "nodes": (lambda _: "") if scored else _averaged("radix_count", ",.0f"),
        "edge chars": (lambda _: "") if scored else _averaged("total_edge_chars", ",.0f"),
        "density": _averaged("density", ".1f"),
        "routed": _averaged("routed_share", ".0%"),
        "real n-grams": grams,
        "copied": _averaged("copied_length", ".1f"),
        "read": _averaged("consumed_share", ".2f"),
        "time": duration,
        "peak MB": lambda group: _shown(group.costs()[1], ",.0f"),
    }
    table = _table("Text and cost", columns, ranking.groups)
    meanings = {
        "real n-grams": "Real n-grams: % of 2/4/8-grams that the source holds.",
        "copied": "Copied: mean verbatim length.",
        "read": "Read: passes over the training text.",
    }
    notes = [meaning for column, meaning in meanings.items() if column in table["columns"]]
    if any(group.identity["until"] != "build" for group in ranking.groups):
        notes.append("Time and memory leave out compiling and the shared build.")
    elif any(group.costs()[0] is None for group in ranking.groups):
        notes.append("To time a build that is cached, set trie.cache = false.")
    table["note"] = " ".join(notes)
    return table


def settings_table(groups: Sequence[Group]) -> Table:
    keys = dict.fromkeys(key for group in groups for key in group.settings)

    def column(key: str) -> Column:
        return lambda g: (
            short_setting(key, g.settings[key]).partition("=")[2] if key in g.settings else ""
        )

    columns = {"arm": lambda group: group.label, **{key: column(key) for key in keys}}
    return _table("Settings that differ", columns, groups)


def comparison_tables(comparison: Comparison) -> list[Table]:
    tables = []
    for ranking in comparison.rankings:
        tables += [score_table(ranking)] if ranking.protocol else []
        tables.append(cost_table(ranking))
    differing = settings_table(comparison.groups)
    return tables + [differing] * (len(differing["columns"]) > 1)


def comparison_notes(comparison: Comparison) -> list[str]:
    notes = []
    if sum(ranking.protocol is not None for ranking in comparison.rankings) > 1:
        notes.append(
            "These runs scored different texts or used different protocols, "
            "so each table stands alone."
        )
    by_state: dict[str, list[str]] = {}
    for run in comparison.unfinished:
        by_state.setdefault(run.state, []).append(f"{run.id} ({run_label(run)})")
    for state, names in by_state.items():
        more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
        notes.append(f"Left out as {state}: {', '.join(names[:12])}{more}.")
    return notes


def run_label(run: Run, *, seed: bool = True) -> str:
    words = [run.arm, *(short_setting(*setting) for setting in run.point.items())]
    return " ".join(words + [str(run.seed)] * (seed and run.seed is not None))


def run_result(run: Run) -> str:
    """The one figure that says most."""
    metrics = run.metrics
    if "ppl" in metrics:
        return f"ppl {metrics['ppl']:.2f} {metrics['seen']}" + " (published protocol)" * (
            metrics["protocol"] == "published"
        )
    if "density" in metrics:
        return f"density {metrics['density']:.1f}"
    return f"{metrics['radix_count']:,} nodes" if "radix_count" in metrics else ""


def run_facts(run: Run) -> dict[str, str]:
    m = run.metrics
    facts = {
        "run": f"{run.id}, {run_label(run)}, {run.state}",
        "corpus": format_value(run.config["corpus"]["source"]),
    }
    if run.error:
        facts["error"] = run.error
    if "radix_count" in m:
        depth = run.config["trie"]["depth"]
        facts["trie"] = (
            f"radix_count {m['radix_count']:,}, total_edge_chars {m['total_edge_chars']:,}, "
            f"{m['caps']:,} caps, D* {m['d_star'] or f'beyond {depth}'}"
        )
    if "density" in m:
        facts["walk"] = f"density {m['density']:.1f}, {m['routed_share']:.1%} of transitions routed"
    if "copied_length" in m:
        grams = [f"{m[key]:.1%} of {n}-grams" for n in (2, 4, 8) if (key := f"real_{n}grams") in m]
        facts["sample"] = (
            f"{m['tokens']:,} tokens, copied {m['copied_length']:.1f} at a time; real: "
            f"{', '.join(grams)}"
        )
    if "steps" in m:
        speed = f" at {m['ms_per_step']:.2f} ms" if "ms_per_step" in m else ""
        best = f", best at step {m['best_step']:,}" if "best_step" in m else ""
        facts["training"] = (
            f"{m['parameters']:,} parameters, {m['steps']:,} steps{speed}, "
            f"{m['consumed_share']:.0%} of the text read{best}"
        )
    if "ppl" in m:
        facts["score"] = (
            f"perplexity {m['ppl']:.4f}, NLL {m['nll']:.4f}, {m['bpc']:.4f} bits per character"
        )
        facts["scored on"] = (
            f"{m['positions']:,} tokens of {scored_corpus(run)}, {PROTOCOL_NAMES[m['protocol']]}"
        )
        facts["text"] = SEEN_MEANINGS[m["seen"]]
        if "verbatim_share" in m:
            facts["verbatim"] = (
                f"{m['verbatim_share']:.1%} of it also stands in the corpus's training part"
            )
    if run.seconds:
        facts["time"] = ", ".join(
            f"{stage} {format_duration(s)}" for stage, s in run.seconds.items()
        )
    if "peak_rss_mb" in m:
        hits = sum(map(bool, run.cache.values()))
        facts["memory"] = f"{m['peak_rss_mb']:,.0f} MB at the peak"
        facts |= (
            {"cache": f"{hits} of {len(run.cache)} entries were there already"} if run.cache else {}
        )
    return facts
