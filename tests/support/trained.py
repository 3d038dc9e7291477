"""`agpt train` and `agpt eval`, without a process or a store."""

from pathlib import Path

from agpt_core.base.workspace import Workspace
from agpt_core.experiment.from_files import scoring_settings, training_settings
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from tests.support import run_here

NGRAM = {"model.kind": "ngram"}


class Trained:
    """What `agpt train` does, in this process."""

    def __init__(self, corpus, settings=NGRAM, eval_corpus=None):
        self.folder = Path(f"run-{len(list(Path().glob('run-*')))}").absolute()
        implied = training_settings(corpus, eval_corpus, settings, Workspace())
        self.metrics = run_here(implied | settings, self.folder).metrics
        self.checkpoint = self.folder / CHECKPOINT_FILE

    def scored_on(self, corpus, settings=None):
        """What `agpt eval` does."""
        given = {"corpus.source": corpus} | (settings or {})
        implied = scoring_settings(self.checkpoint, given, Workspace())
        return run_here(implied | given, self.folder / "eval").metrics
