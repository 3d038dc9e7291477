"""Evaluators: functions that give a run more scores than its loss.

An evaluator is one file, either in this package or a plugin, and needs no change elsewhere. Those
here run for every scored run, and a plugin's for the runs that name it.
"""

import hashlib
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from agpt_core.base.errors import RunError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.items import Items
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import Likelihood
from agpt_core.evaluation.selection import Selection
from agpt_core.models.base import LanguageModel
from agpt_core.text.corpus import Corpus


@dataclass(frozen=True)
class Evaluation:
    """What an evaluator is given."""

    model: LanguageModel
    corpus: Corpus
    selection: Selection
    """The tokens of `corpus` to score. In a search's trial, they are the validation slice."""
    options: EvalOptions
    workspace: Workspace
    likelihood: Likelihood
    """The loss on `selection`, which is already measured."""


@dataclass(frozen=True)
class Score:
    """A name, a direction, and values by block. The score is their weighted mean.

    Blocks are independent samples of the data: passages, items or paradigms. Two runs are paired
    block by block, so an evaluator gives the same blocks, in the same order, for every model.

    Args:
        name: For `--metric` and the run's JSON, in lower case with underscores.
        values: One for each block. Or `Items`, for data other than the scored text, of which a
            model may be unable to read some. Runs are then compared on what all of them read.
        weights: One for each block, such as its length. By default they are equal.
        higher_is_better: The direction of verdicts and searches.
        is_fraction: The score runs from 0 to 1, so differences are given in percentage points.
        data: A checksum of what was scored, if the scored text does not decide that. Runs that
            differ in it are never ranked together.

    Example:
        Score("pairs_accuracy", [1, 0, 1, 1], higher_is_better=True, is_fraction=True).value  # 0.75
    """

    name: str
    values: ArrayLike | Items
    weights: ArrayLike | None = None
    _: KW_ONLY
    higher_is_better: bool
    is_fraction: bool = False
    data: str = ""

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise RunError(f"The score {self.name!r} {fault}.", "Fix its evaluator.")

    def _fault(self) -> str | None:
        values, weights = self._arrays()
        if not re.fullmatch("[a-z][a-z0-9_]*", self.name):
            return "needs a name of lower-case letters, digits and underscores"
        if isinstance(self.values, Items) and not self.data:
            return "has items, so it needs `data` to say which"
        if values.ndim != 1 or not values.size or weights.shape != values.shape:
            return "needs a list of values, with one weight for each"
        if not (np.isfinite([values, weights]).all() and (weights > 0).all()):
            return "needs finite values and positive weights"
        if self.is_fraction and not 0 <= values.min() <= values.max() <= 1:
            return "is a fraction, but has values outside 0 to 1"
        return None

    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.values, Items):
            return self.values.values[self.values.is_scored], self.values.weights()
        values = np.asarray(self.values, np.float64)
        weights = np.ones_like(values) if self.weights is None else self.weights
        return values, np.asarray(weights, np.float64)

    @property
    def value(self) -> float:
        if isinstance(self.values, Items):
            return self.values.mean
        values, weights = self._arrays()
        return float(np.average(values, weights=weights))

    def to_json(self) -> dict[str, Any]:
        """What a run stores under `metrics.scores`, which is all that a comparison needs."""
        values, weights = self._arrays()
        blocks = {"block_totals": (values * weights).tolist(), "block_weights": weights.tolist()}
        return {
            "higher_is_better": bool(self.higher_is_better),
            "is_fraction": bool(self.is_fraction),
            "data": str(self.data),
            **(self.values.to_json() if isinstance(self.values, Items) else blocks),
        }


@dataclass(frozen=True)
class Evaluator:
    function: Callable[[Evaluation], Score | Sequence[Score]]

    def __call__(self, evaluation: Evaluation) -> list[Score]:
        scores = self.function(evaluation)
        listed = [scores] if isinstance(scores, Score) else scores
        return [replace(score, data=f"{score.data}{self._definition()}") for score in listed]

    def _definition(self) -> str:
        """A checksum of a plugin's function, so that scores from before an edit are ranked apart.

        It is of the text, which every Python reads alike, without comment lines, and of the
        numbers and strings that a `partial` binds.
        """
        function = getattr(self.function, "func", self.function)  # of a functools.partial
        written = function if inspect.isroutine(function) else type(function)
        if written.__module__.startswith(__name__):
            return ""
        lines = map(str.rstrip, inspect.getsource(written).splitlines())
        code = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
        if isinstance(self.function, partial):
            bound = self.function.args, sorted(self.function.keywords.items())
            code += json.dumps(bound, skipkeys=True, default=lambda value: type(value).__name__)
        return " " + hashlib.sha256(code.encode()).hexdigest()[:12]


def evaluator(function: Callable[[Evaluation], Score | Sequence[Score]]) -> Evaluator:
    """Mark a function as an evaluator, which the eval stage calls once the loss is measured.

    Args:
        function: Takes an `Evaluation`, and returns a `Score` or a list of them. The list is
            empty for a run that it does not apply to.

    Example:
        @evaluator
        def under_two_nats(evaluation):
            loss = evaluation.likelihood
            per_character = np.divide(loss.block_losses, loss.block_characters)
            return Score("easy_blocks", per_character < 2, higher_is_better=True, is_fraction=True)
    """
    return Evaluator(function)


def built_in_modules() -> list[str]:
    """The modules of this package, by name. Finding them imports none."""
    return [module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")]


def evaluators_in(module: ModuleType) -> list[Evaluator]:
    return [found for found in vars(module).values() if isinstance(found, Evaluator)]
