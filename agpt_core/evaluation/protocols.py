"""The three perplexity protocols."""

import math
from dataclasses import dataclass

from agpt_core.base.errors import RunError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import EvalOptions, scored_range
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.base import LanguageModel
from agpt_core.text.corpus import Corpus


@dataclass(frozen=True)
class Score:
    nll: float
    ppl: float
    bpc: float
    positions: int


def score(
    model: LanguageModel,
    corpus: Corpus,
    options: EvalOptions | None = None,
    workspace: Workspace | None = None,
) -> Score:
    options, workspace = options or EvalOptions(), workspace or Workspace()
    scored = scored_range(corpus, options, model.seq_len)
    losses = token_losses(
        model,
        corpus.tokens,
        scored,
        corpus.tokenizer.size,
        stride=1 if options.protocol == "published" else None,
        threads=workspace.threads,
        progress=workspace.progress,
    )
    nll = float(losses.mean())
    if not nll < 700:  # past this, the perplexity itself is infinite
        raise RunError("The model's loss on the scored text is non-finite.", "Lower train.lr.")
    bits = float(losses.sum()) / math.log(2)
    return Score(nll, math.exp(nll), bits / max(1, len(corpus.characters(scored))), len(scored))
