"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Corpus = Annotated[
    str,
    Argument(
        help="A text file, a table (JSONL, CSV, Parquet), a folder, or a name from `agpt data`."
    ),
]
Model = Annotated[str, Argument(help="A run's id or name, a checkpoint file, or hf:NAME.")]
Targets = Annotated[list[str], Argument(metavar="RUN|EXPERIMENT...", show_default=False)]
OptionalTargets = Annotated[
    list[str] | None, Argument(metavar="[RUN|EXPERIMENT]...", show_default=False)
]

Sets = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a config key; `agpt presets --keys` lists them. Repeatable.",
    ),
]
PresetName = Annotated[
    str,
    Argument(help="A preset (an experiment's TOML config) by name or path, or an experiment's id."),
]
Sweeps = Annotated[
    list[str] | None, Option(metavar="KEY=A,B", help="Run a grid over these values. Repeatable.")
]
Seeds = Annotated[
    str | None, Option(metavar="42,44", help="The seeds to run. [default: the preset's]")
]
OtherCorpus = Annotated[
    str | None, Option(help="The file, folder or named corpus to train on. [default: the preset's]")
]
Jobs = Annotated[int | None, Option(min=1, max=10_000, help="Maximum concurrent runs.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Encoding = Annotated[str | None, Option(help="The corpus's encoding, if it is not UTF-8.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Detach = Annotated[bool, Option("--detach", help="Queue the runs, and do not wait.")]
Foreground = Annotated[
    bool, Option("--foreground", help="Run in this process, for breakpoint() and profilers.")
]
Name = Annotated[str, Option(help="A name to use in place of the id.", show_default=False)]
Force = Annotated[bool, Option("--force", help="Let --out overwrite a file.")]
Out = Annotated[Path | None, Option(help="The file to write.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="The random seed.")]
Depth = Annotated[int | None, Option(help="The trie's depth. [default: 32]")]
SeqLen = Annotated[int | None, Option(help="The context length, in tokens. [default: 128]")]
Vocab = Annotated[
    str | None, Option(metavar="CORPUS", help="The corpus to take the vocabulary from.")
]
CurrentCode = Annotated[
    bool,
    Option(
        "--current-code", help="Use the plugins' current files, not the experiment's code snapshot."
    ),
]
Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE",
        help="Load this Python file, such as a model of your own. Repeatable.",
    ),
]
PoolCode = Annotated[
    bool, Option("--pool-code", help="Pool seeds that ran on different versions of the code.")
]
WithSd = Annotated[bool, Option("--sd", help="Show scores as mean ± sd, not as a range.")]
ScoreName = Annotated[
    str | None,
    Option(
        "--metric",
        metavar="NAME",
        help="The score to rank by. [default: ppl, or bits across tokenizers]",
    ),
]
Baseline = Annotated[
    str | None,
    Option(help="What to compare against: an arm, an id or KEY=VALUE. [default: the preset's]"),
]
