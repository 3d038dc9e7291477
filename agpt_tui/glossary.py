"""What each term and column means, in a line. The screens show it where the term appears."""

from agpt_core.experiment.metrics import LOSSES, METRICS, ScoreMetric

TERMS = {
    # An experiment.
    "preset": "a question, and the runs that answer it",
    "experiment": "one launch of a preset",
    "run": "one model, trained and scored",
    "arm": "one variant under comparison; a row pools the runs that differ only by seed",
    "seed": "fixes a run's randomness; several seeds measure run-to-run variance",
    "baseline": "the arm that the others are measured against",
    "sweep": "a grid of settings, with runs at each point",
    "search": "a hyperparameter search, scored on the validation text",
    "trial": "one run of a search; a poor one is pruned (stopped early)",
    "corpus": "the text to learn from",
    "token": "the unit that a model reads: a character, a byte, a subword or a word",
    "<|endoftext|>": "the token that ends a document, such as a row of a table",
    "step": "one update of the weights, from one batch of text",
    "held-out": "text that is kept from training, to score on",
    "validation": "a second slice that is kept from training, to tune on",
    "loss": "cross-entropy of the true next token, in nats; lower is better",
    "exact": "a count-based model, with no seed and no training steps",
    "temperature": "divides the logits before sampling; 0 is greedy decoding",
    "minimal pairs": "grammatical sentences, each with an ungrammatical twin, as in BLiMP",
    "paradigm": "one kind of minimal pair, such as subject-verb agreement",
    "code version": "a checksum of the code that a run used; other code makes another row",
    "outside model": "pretrained elsewhere (hf:NAME), so it may have seen the text",
    "frontier": "each arm's best size at each budget of FLOPs, tokens or seconds",
    "each-arm search": "an equal search for every arm; winners rerun on new seeds",
    # A comparison's columns.
    "pairs_accuracy": "share of minimal pairs it gets right; 0.5 is chance",
    "items": "how many pairs were scored",
    "Δ points": "the change from the baseline's score, in percentage points",
    "best size": "the settings of the arm's best row at this budget",
    "of those tried": "edge means that a better size may lie beyond those tried",
    "n": "how many seeds the row has; exact means that the model has no randomness",
    "ppl": "perplexity, exp(mean loss); lower is better",
    "bpb": "bits per byte of UTF-8, which compares across tokenizers; lower is better",
    "bpc": "bits per character, which compares across tokenizers; lower is better",
    "nll": "the mean loss of a token, in nats; lower is better",
    "range": "the scores of the best seed and of the worst",
    "Δ %": "the change from the baseline's score, in percent of it",
    "95% interval": "confidence interval of Δ; if it spans 0, the rows may be equal",
    "verdict": "better or worse only if p < 0.05 after Holm's correction",
    "to settle": "the seeds, or the text, needed to detect this gap with 80% power",
    "reach": "effective context: the most earlier tokens that a prediction can use",
    "outcome": "a trial is pruned (stopped early) once it falls far behind",
    "seconds": "a run's mean time, without compiling and what all seeds share",
    "tokens read": "how many tokens training read, counting repeats",
    "FLOPs": "floating-point operations used in training",
    "budget used": "the time that those steps took, as a share of the budget",
    "tables MB": "the size of a model's n-gram counts, and of its index of the text",
    "against": "this row's baseline",
    "text": "seen if the scored text was in the training data (contamination)",
    "published": "the figure that the original study gave",
    "time": "a run's mean time, without compiling and what all seeds share",
    "peak MB": "a run's peak resident memory",
    "peak device MB": "a run's peak GPU memory",
    "steps in its seconds": "how many steps its time budget came to",
    "parameters": "how many weights the model has",
    "ms a step": "the median time of a training step",
    "read": "epochs: passes over the training text",
    # Other metrics, which may be a plot's axis.
    "tokens scored": "how many tokens the score is the mean of",
    "tokens left out": "those not scored: repeats, and what the model lacks",
    "characters that the model lacks": "they are not scored",
    "verbatim": "the fraction of the scored text that also occurs in the training text",
    "corpus tokens": "the length of the whole corpus",
    "vocabulary": "how many different tokens there are",
    "caps": "the number of leaves in the trie",
    "tokens sampled": "the length of the walk",
    "real 2-grams": "the fraction of a walk's 2-grams that occur in the source",
    "real 4-grams": "the fraction of a walk's 4-grams that occur in the source",
    "steps": "the number of optimizer steps",
    "tokens a step": "the batch size, in tokens",
    "best step": "the step whose weights early stopping kept",
    "validation nll": "the loss on the validation slice, at the best step",
    "MB": "a run's resident memory at its end",
    "working MB": "a run's peak resident memory after the shared build",
    "device MB": "a run's GPU memory at its end",
    # The lens.
    "nats": "the unit of loss, −ln p; 0.69 is p = 1/2, and 3 is about p = 1/20",
    "gap": "the first model's loss minus the other's; below 0, the first gains",
    "other": "the other model's mean loss on these tokens",
    "tokens": "a kind of token, or the length of its match",
    "match": "the longest suffix of the context that occurs in the training text",
    "share": "of all the scored tokens",
    "adds": "share × gap, or share × loss: the row's part of the mean",
    "never seen": "a token that the training text lacks",
    # Tries and walks.
    "trie": "a prefix tree of all of a text's substrings, up to a depth",
    "depth": "the length of the longest substring in the trie",
    "mass": "the number of occurrences",
    "entropy": "the entropy of the next symbol; 0 means that only one ever follows",
    "wrap-around": "a walk that copies a path, then re-enters the trie at its next symbol",
    "wormhole": "a walk that jumps back up the trie as soon as its path stops branching",
    "Kneser-Ney": "an n-gram model with Kneser-Ney smoothing",
    "prior": "an n-gram distribution of the next token, which the network corrects",
    "substrate": "the graph that says which tokens are neighbours",
    "edge": "the symbols on the way to a child",
    "cap": "a leaf, below which the text never branches",
    "tunnel": "a cap's edge, which only copies the text",
    "transition": "a walk's jump back to the top of the trie",
    "D*": "the depth at which branching has all but ended",
    "branching %": "the share of the text's positions whose path still branches at this depth",
    "forks": "the nodes that branch at this depth, as a share of their peak",
    "density": "tokens of a walk for each transition",
    "routed": "the share of transitions that the method itself chose",
    "real 8-grams": "the fraction of a walk's 8-grams that occur in the source",
    "copied": "the mean length of the spans that a walk copies from its source",
    "nodes": "how many nodes the trie has",
    "edge chars": "how many symbols all of the trie's edges hold",
}


def meaning_of(term: str) -> str:
    """The definition of a term, a metric's label or a preset's key. Empty if it is unknown."""
    from agpt_core.experiment.config import schema  # slow to import

    if term in TERMS:
        return TERMS[term]
    if key := schema().get(term):
        return key.field.description or ""
    return next((metric.meaning for metric in METRICS.values() if metric.label == term), "")


def score_meaning(score: ScoreMetric) -> str:
    """Also of a score that a plugin defines."""
    if score.name.startswith("pairs_accuracy"):  # one on other pairs has their name appended
        return TERMS["pairs_accuracy"]
    own = f"an evaluator's score; {score.direction}"
    return TERMS[score.name] if score in LOSSES else own
