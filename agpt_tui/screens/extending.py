"""Adding seeds or steps to an experiment. `agpt extend` queues them."""

import itertools
from collections.abc import Sequence
from functools import partial

from agpt_core.base.printable import counted
from agpt_core.runs.comparison.groups import Group
from agpt_core.runs.store.records import Run
from agpt_tui.dialogs import AskSeveral, Confirm
from agpt_tui.launcher import run_detached, whole_number
from agpt_tui.shell import Shell

_MIN_SEEDS = 3
_EXTRA_SEEDS = 2
_MAX_RUNS_WITHOUT_ASKING = 12
_MAX_NEW_SEEDS = 1000


def _fresh_seeds(taken: set[int | None], count: int) -> list[int]:
    return list(itertools.islice((seed for seed in itertools.count(1) if seed not in taken), count))


def _with_seeds(target: str, seeds: Sequence[int]) -> list[str]:
    return ["extend", target, f"--seeds={','.join(map(str, seeds))}"]


def confirm(app: Shell, group: Group) -> None:
    """Run a row and its baseline on the same seeds: enough for 80% power, or a few more."""
    sides = [side for side in (group, group.against) if side and side.first.seed is not None]
    if not sides:
        app.tell("No seed would change this row. Only a longer text can settle it.")
        return
    existing = list(
        dict.fromkeys(run.seed for side in sides for run in side.runs if run.seed is not None)
    )
    fewest = min(len(side.runs) for side in sides)
    wanted = group.seeds_needed or max(_MIN_SEEDS, fewest + _EXTRA_SEEDS)
    trial_seeds = {
        run.seed for run in app.snapshot.by_experiment[group.first.experiment] if run.trial
    }
    seeds = existing + _fresh_seeds({*existing, *trial_seeds}, max(0, wanted - len(existing)))
    new_runs = counted(sum(len(seeds) - len(side.runs) for side in sides), "run")
    rows = " and ".join(side.label for side in sides)

    def queue() -> None:
        for side in sides:
            if len(side.runs) < len(seeds):
                run_detached(_with_seeds(side.first.id, seeds))

    def go(agreed: bool | None) -> None:
        if agreed:
            app.tell(f"Bringing {rows} to {len(seeds)} seeds, with {new_runs}.")
            app.attempt("Nothing was added", queue)

    if len(sides) * (len(seeds) - fewest) > _MAX_RUNS_WITHOUT_ASKING:
        question = f"It takes about {len(seeds)} seeds of {rows} to settle this. Add {new_runs}?"
        app.push_screen(Confirm("Confirm this row?", question), go)
    else:
        go(True)


def extend(app: Shell, target: str, experiment_runs: Sequence[Run]) -> None:
    """`target` is the experiment, or one of its runs, which stands for its row."""

    def queue(entered: dict[str, str]) -> None:
        count = whole_number("seeds", entered["seeds"], _MAX_NEW_SEEDS)
        steps = whole_number("steps", entered["steps"])
        arguments = ["extend", target]
        if count:
            arguments = _with_seeds(target, _fresh_seeds({r.seed for r in experiment_runs}, count))
        run_detached([*arguments, f"--steps={steps}"] if steps else arguments)

    def go(entered: dict[str, str] | None) -> None:
        if entered and any(entered.values()):
            app.attempt("Nothing was added", partial(queue, entered))

    about = (
        "Say how many more seeds to run, or else how many more steps to train finished runs for."
    )
    app.push_screen(AskSeveral(f"Extend {target}", about, {"seeds": "", "steps": ""}), go)
