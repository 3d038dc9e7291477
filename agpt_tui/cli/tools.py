"""Commands that compute in this process and store no run: inspect, generate and bench."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from agpt_tui.cli.parameters import Corpus, Encoding, Force, Json, Model, Plugins, Seed, Sets, Vocab


def inspect(
    corpus: Corpus, sets: Sets = None, encoding: Encoding = None, as_json: Json = False
) -> None:
    """Show how a corpus is read and split, without training."""
    from agpt_core.base.printable import printable
    from agpt_core.experiment.config import resolve
    from agpt_core.text.inspection import inspect_corpus
    from agpt_tui.cli.launching import read_settings
    from agpt_tui.cli.output import print_facts, print_json, print_line
    from agpt_tui.cli.progress import preparing

    settings = read_settings(sets, {"corpus.source": corpus, "corpus.encoding": encoding})
    options = resolve({"until": "build"} | settings).corpus
    with preparing() as workspace:
        inspection = inspect_corpus(options, workspace)
    if as_json:
        print_json(inspection.to_json())
        return
    print_facts(inspection.facts() | {"sha256": inspection.sha256})
    for part in inspection.parts:
        print()
        print_line(f"{part.name}: {part.summary()}", "bold")
        print_line(printable(part.opening, one_line=True))


def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    tokens: Annotated[int, Option(min=0, max=10**8, help="How many tokens to generate.")] = 400,
    temperature: Annotated[float, Option(help="0 is greedy decoding.")] = 0.8,
    top_k: Annotated[
        int | None, Option(min=1, help="Sample from the k most likely tokens.")
    ] = None,
    seed: Seed = 42,
    vocab: Vocab = None,
    encoding: Encoding = None,
    plugins: Plugins = None,
) -> None:
    """Continue a prompt."""
    from agpt_core.base.printable import printable
    from agpt_core.experiment.from_files import open_checkpoint, restore_model
    from agpt_core.models import generation
    from agpt_tui.cli.launching import find_trained_model

    found = find_trained_model(model)
    checkpoint = open_checkpoint(found.path, found.plugins, plugins or ())
    loaded, tokenizer = restore_model(checkpoint, vocab, encoding)
    pieces = generation.generate(
        loaded, tokenizer, prompt, tokens, temperature=temperature, top_k=top_k, seed=seed
    )
    # A terminal would interpret control codes. A file or a pipe gets them unchanged.
    shown = printable if sys.stdout.isatty() else str
    print(shown(prompt), end="")
    for piece in pieces:
        print(shown(piece), end="", flush=True)
    print()


bench = typer.Typer(help="Time parts of agpt.", no_args_is_help=True, rich_markup_mode=None)


@bench.command()
def attention(
    max_length: Annotated[int, Option(min=8, max=16_384, help="The longest context.")] = 4096,
    out: Annotated[Path | None, Option(help="Also write a plot or a table.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Time each attention mode's forward pass over context lengths."""
    from agpt_core.base.errors import InputError
    from agpt_core.evaluation.attention_timing import MODES, time_attention
    from agpt_core.runs.reports.figures import IMAGE_FORMATS, save_plots
    from agpt_core.runs.reports.plots import timing_plot
    from agpt_core.runs.reports.run_files import check_target
    from agpt_core.runs.reports.text_formats import TEXT_FORMATS, tables_text, write_text
    from agpt_tui.cli.output import print_json, print_line, print_tables
    from agpt_tui.cli.progress import progress_line

    format_ = out.suffix.removeprefix(".") if out else ""
    if out:
        check_target(out, force=force)
        if format_ not in TEXT_FORMATS + IMAGE_FORMATS:
            raise InputError(
                f"Timings cannot be written as {out.name}.",
                f"Use {', '.join(IMAGE_FORMATS + TEXT_FORMATS)}.",
            )
    with progress_line("Timing") as progress:
        timings = time_attention(max_length, progress)
    if as_json:
        exponents = {mode: timings.exponent(mode) for mode in MODES}
        print_json({"lengths": timings.lengths, "seconds": timings.seconds, "exponents": exponents})
    else:
        print_line("Time on a log scale: h hybrid, m mixed, w windowed, g geometric", "bold")
        for line in _dot_plot(timings.lengths, timings.seconds):
            print_line(line)
        print()
        print_tables([timings.table()])
    if out and format_ in IMAGE_FORMATS:
        save_plots([timing_plot(timings.lengths, timings.seconds)], out, format_)
    elif out:
        write_text(out, tables_text([timings.table()], format_))


def _dot_plot(lengths: list[int], seconds: dict[str, list[float]], width: int = 64) -> list[str]:
    low = min(map(min, seconds.values()))
    high = max(map(max, seconds.values()))
    lines = []
    for row, length in enumerate(lengths):
        cells = ["·"] * (width + 1)
        for mode, times in seconds.items():
            cells[round(width * math.log(times[row] / low) / (math.log(high / low) or 1))] = mode[0]
        lines.append(f"{length:>6} {''.join(cells)}")
    return [
        *lines,
        f"{'':7}{f'{1e6 * low:,.0f} µs':<{width // 2}}{f'{1e6 * high:,.0f} µs':>{width // 2 + 1}}",
    ]
