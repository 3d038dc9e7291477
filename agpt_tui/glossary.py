"""What each term and column means, in a line. The screens show it where the term appears."""

from agpt_core.experiment.metrics import METRICS

TERMS = {
    # An experiment.
    "preset": "a question, and the runs that answer it",
    "experiment": "one launch of a preset",
    "run": "one model, trained and scored",
    "arm": "one way of training; a row pools the runs that differ only by seed",
    "seed": "the number that fixes a run's randomness; several show how far luck goes",
    "baseline": "the arm that the others are measured against",
    "sweep": "a grid of settings, with runs at each point",
    "search": "trials that home in on the best settings, using the validation text",
    "trial": "one run of a search; a poor one is pruned, or cut short",
    "corpus": "the text to learn from",
    "token": "the unit that a model reads: a character, a byte, a piece or a word",
    "step": "one update of the weights, from one batch of text",
    "held-out": "text that is kept from training, to score on",
    "validation": "a second slice that is kept from training, to tune on",
    "loss": "surprise at the true next token, in nats; lower is better",
    "exact": "a model that counts, so it has no seed and takes no steps",
    "temperature": "how freely tokens are drawn; 0 always takes the likeliest",
    # A comparison's columns.
    "n": "how many seeds the row has; exact means that the model has no randomness",
    "ppl": "perplexity, or how many tokens the model wavers among; lower is better",
    "bpc": "bits per character, which compares across tokenizers; lower is better",
    "nll": "the mean loss of a token, in nats; lower is better",
    "range": "the scores of the best seed and of the worst",
    "Δ %": "the change from the baseline's score; below 0 is better",
    "95% interval": "where Δ plausibly lies; if that spans 0, the rows may be equal",
    "verdict": "better or worse only if chance is unlikely, given how many rows are tested",
    "to settle": "the seeds, or the longer text, that would show a gap of this size",
    "reach": "the most earlier tokens that a prediction may read",
    "outcome": "a trial is pruned, or cut short, once it falls far behind",
    "seconds": "a run's mean time, without compiling and the shared build",
    "tokens read": "how many tokens training read, counting repeats",
    "FLOPs": "the arithmetic that training took",
    "against": "the row that this one is measured against",
    "text": "seen if the model met the scored text in training, which flatters it",
    "published": "the figure that the original study gave",
    "time": "a run's mean time, without compiling and the shared build",
    "peak MB": "the most memory that a run held",
    "peak device MB": "the most of a GPU's memory that a run held",
    "steps in its seconds": "how many steps its time budget came to",
    "parameters": "how many weights the model has",
    "ms a step": "the median time of a training step",
    "read": "passes over the training text",
    # Other metrics, which may be a plot's axis.
    "tokens scored": "how many tokens the score is the mean of",
    "tokens left out": "those not scored: repeats, and what the model lacks",
    "characters that the model lacks": "they are not scored",
    "verbatim": "the share of the scored text that the training text holds too",
    "corpus tokens": "the length of the whole corpus",
    "vocabulary": "how many different tokens there are",
    "caps": "how many last nodes the trie has",
    "tokens sampled": "the length of the walk",
    "real 2-grams": "the share of a walk's token pairs that the source holds",
    "real 4-grams": "the share of a walk's 4-token stretches that the source holds",
    "steps": "how many updates of the weights training made",
    "tokens a step": "the size of a batch",
    "best step": "the step whose weights early stopping kept",
    "validation nll": "the loss on the validation slice, at the best step",
    "MB": "the memory that a run held at its end",
    "working MB": "the most memory that a run held after the shared build",
    "device MB": "the GPU's memory that a run held at its end",
    # The lens.
    "nats": "the unit of loss; at 0.69 the true token had an even chance, and at 3 one in 20",
    "gap": "the first model's loss minus the other's; below 0, the first gains",
    "other": "the other model's mean loss on these tokens",
    "tokens": "a kind of token, or the length of its match",
    "match": "the longest stretch just before a token that the training text holds too",
    "share": "of all the scored tokens",
    "adds": "share × gap, or share × loss: the row's part of the mean",
    "never seen": "a token that the training text lacks",
    # Tries and walks.
    "trie": "a tree of all of a text's short stretches",
    "depth": "the length of the longest stretch that the trie holds",
    "mass": "how often it occurs",
    "entropy": "how open the next symbol is; 0 means that only one ever follows",
    "wrap-around": "a walk that copies a path, then re-enters the trie at its next symbol",
    "wormhole": "a walk that jumps back up the trie as soon as its path stops branching",
    "Kneser-Ney": "a classic model that counts what followed each short context",
    "prior": "a first guess at the next token, which the network then corrects",
    "substrate": "the graph that says which tokens are neighbours",
    "edge": "the symbols on the way to a child",
    "cap": "a last node, below which the text never branches",
    "tunnel": "a cap's edge, which only copies the text",
    "transition": "a walk's jump back to the top of the trie",
    "D*": "the depth at which branching has all but ended",
    "density": "tokens of a walk for each transition",
    "routed": "the share of transitions that the method itself chose",
    "real 8-grams": "the share of a walk's 8-token stretches that the source holds",
    "copied": "the mean length of the stretches that a walk copies from its source",
    "nodes": "how many nodes the trie has",
    "edge chars": "how many symbols all of the trie's edges hold",
}


def meaning_of(term: str) -> str:
    """Of a term, a metric's label or a preset's key. Empty if it is none of them."""
    from agpt_core.experiment.config import schema  # slow to import

    if term in TERMS:
        return TERMS[term]
    if key := schema().get(term):
        return key.field.description or ""
    return next((metric.meaning for metric in METRICS.values() if metric.label == term), "")
