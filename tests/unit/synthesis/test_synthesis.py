import random
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import Workspace
from agpt_core.synthesis.attention_bridge import bridge_loss, gather
from agpt_core.synthesis.diagnostics import copy_diagnostics
from agpt_core.synthesis.methods import METHODS
from agpt_core.synthesis.preview import preview
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Routes
from agpt_core.text.tokenizers import MARKER, CharTokenizer
from agpt_core.trie.radix import build_trie
from tests.support import encode, prose
from tests.support.oracles.tries import leaf_of, literal_walk, naive_trie, tail_length
from tests.support.oracles.twins import log_softmax
from tests.support.small_steps import small_steps

CLASSIC = [
    ("wrap", {}),
    *((f"wormhole-v{v}", {"tunnel": t}) for v in (1, 2) for t in ("walk", "skip")),
]
ALL = [*CLASSIC, ("suffix-link", {}), ("attention-bridge", {"bridge_steps": 2, "candidates": 40})]
TEXT = prose(3000)


def source_of(text, depth, workspace=None):
    tokens, tokenizer = encode(text)
    return Source(build_trie(tokens, depth), tokenizer, workspace)


def router_of(source, name, options):
    return METHODS[name].load()(source, METHODS[name].options(**options))


def walks_of(source, sample):
    """Each walk's start in the text, the place in its path where it began, and what it emitted."""
    cuts = [0, *(np.flatnonzero(np.diff(sample.origins) != 1) + 1), len(sample.tokens)]
    for start, stop in pairwise(cuts[:-1]):
        rank, place = divmod(int(sample.origins[start]), 256)
        yield (
            int(source.trie.starts[rank]),
            place,
            source.tokenizer.decode(sample.tokens[start:stop]),
        )


def grams(text, size):
    return Counter(text[at : at + size] for at in range(len(text) - size + 1))


@pytest.mark.parametrize(("name", "options"), CLASSIC)
def test_the_shortcut_samples_as_a_literal_walk_does(name, options):
    text = "".join(random.Random(1).choices(["abc", "ab", "cad", "b", "dd"], k=25)) + "$ab"
    source = source_of(text, 6)
    fast = source.tokenizer.decode(router_of(source, name, options).sample(200_000, 0).tokens)
    slow = literal_walk(text, 6, name, options.get("tunnel") == "skip", 100_000, random.Random(0))
    fast, slow = grams(fast, 3), grams(slow, 3)
    assert sum(abs(fast[g] / 200_000 - slow[g] / 100_000) for g in fast | slow) / 2 < 0.015


@given(
    st.text("ab=", min_size=2, max_size=40),
    st.integers(0, 30),
    st.integers(1, 8),
    st.sampled_from(ALL),
)
def test_no_method_hangs_or_is_trapped(text, tail, depth, method):
    text += "=" * tail
    if len(text) <= depth:
        with pytest.raises(InputError, match="too few"):
            source_of(text, depth)
        return
    source = source_of(text, depth)
    sample = router_of(source, *method).sample(20_000, 0, trace=True)
    late = {int(source.trie.starts[origin // 256]) for origin in sample.origins[10_000:]}
    assert len(sample.tokens) == 20_000
    assert max(late) + depth < len(text)
    assert len(late) > 1 or len(text) <= depth + 2


@pytest.mark.parametrize(("name", "options"), ALL)
def test_seeds_layouts_and_markers(name, options):
    source = source_of(TEXT, 8)
    router, size = router_of(source, name, options), source.tokenizer.size
    plain = router.sample(5000, 1)
    assert (
        plain.tokens.tolist()
        == router.sample(5000, 1).tokens.tolist()
        != router.sample(5000, 2).tokens.tolist()
    )
    marked = router.sample(5000, 1, marker=size)
    real = marked.tokens[marked.tokens != size]
    assert len(marked.tokens) == 5000
    assert real.tolist() == plain.tokens[: len(real)].tolist()
    assert marked.density == pytest.approx(len(real) / (5000 - len(real)), rel=0.01)
    aligned = router.sample(20_000, 1, aligned_to=10, trace=True)
    assert (aligned.origins[::10] % 256 == 0).all()
    spans = preview(source, router, 300, 1, marker=True)
    assert "".join(text for _, text in spans) == source.tokenizer.decode(marked.tokens[:300])
    assert all(part == "transition" for part, text in spans if MARKER in text)
    assert ("tunnel" in {part for part, _ in spans}) == (options.get("tunnel") != "skip")


@pytest.mark.parametrize(("name", "options"), [*ALL, ("wrap", {"space_cut": True})])
def test_working_in_small_steps_gives_the_same_sample(name, options):
    whole = router_of(source_of(TEXT, 8), name, options).sample(20_000, 0)
    with small_steps(7):
        stepwise = router_of(source_of(TEXT, 8, Workspace(2)), name, options).sample(20_000, 0)
    assert stepwise.tokens.tolist() == whole.tokens.tolist()
    assert stepwise.routed_share == whole.routed_share


@given(st.text("aaaaaaaaaaaaaaaaaaaab", min_size=9, max_size=300), st.integers(1, 8))
def test_tails_end_at_the_first_low_entropy(text, depth):
    suffix_root = naive_trie(text[::-1], depth)
    with small_steps(2):
        source = source_of(text, depth)
        lengths = source.tail_lengths
    for start, length in zip(source.trie.starts, lengths, strict=True):
        if start > 0 and start + depth <= len(text):
            assert length == tail_length(suffix_root, text[start : start + depth])


@pytest.mark.parametrize("filler", [0, 0.95])
@pytest.mark.parametrize(
    ("name", "bytes_a_token"), [("wrap", 10), ("wormhole-v1", 11), ("wormhole-v2", 14)]
)
def test_no_temporary_is_as_long_as_the_text(name, bytes_a_token, filler):
    rng = np.random.default_rng(0)
    tokens = rng.integers(8, size=400_000).astype(np.uint16)
    tokens[rng.random(len(tokens)) < filler] = 0
    router_of(source_of(TEXT, 4), name, {})  # loads the kernels
    with small_steps(2000):
        tracemalloc.start()
        router_of(Source(build_trie(tokens, 32), CharTokenizer("abcdefgh")), name, {})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < bytes_a_token * len(tokens)


def test_a_plugins_tables_may_be_strided_and_of_any_integer_type():
    source = source_of(TEXT, 4)
    bridges = source.symbols_at(4)
    expected = Routes(source.trie, stop=4, target=bridges).sample(2000, 0)
    for target in (bridges.astype(np.int64), np.repeat(bridges, 2)[::2], bridges.tolist()):
        sample = Routes(source.trie, stop=np.full(len(TEXT), 4), target=target).sample(2000, 0)
        assert sample.tokens.tolist() == expected.tokens.tolist()


def test_wrap_emits_the_bridge_once():
    source = source_of("abcdefghij" * 50, 4)
    text = source.tokenizer.decode(router_of(source, "wrap", {}).sample(60, 3).tokens)
    assert text in "abcdefghij" * 8


def test_space_cut_ends_at_the_last_space_of_the_leaf():
    source, root = source_of(TEXT, 12), naive_trie(TEXT, 12)
    for start, _, emitted in walks_of(
        source, router_of(source, "wrap", {"space_cut": True}).sample(3000, 0, trace=True)
    ):
        path = TEXT[start : start + 12]
        space = path.rfind(" ", max(1, leaf_of(root, path).start))
        assert emitted == (path[:space] if space > 0 else path)


@pytest.mark.parametrize("depth", [1, 4, 12])
def test_suffix_link_seams_are_real_and_longest(depth):
    text = TEXT + "#" * (depth + 1)
    source = source_of(text, depth)
    branching = {node.path for node in naive_trie(text, depth).below() if len(node.path) < depth}
    out, linked = "", 0
    for start, kept, emitted in walks_of(
        source, router_of(source, "suffix-link", {}).sample(3000, 0, trace=True)
    ):
        longest = max(
            (k for k in range(1, min(depth, len(out) + 1)) if out[-k:] in branching), default=0
        )
        assert kept == longest
        assert out[len(out) - kept :] + emitted == text[start : start + depth + 1]
        out, linked = out + emitted, linked + (kept > 0)
    assert linked > 100 or depth == 1


def test_bayes_inverse_is_the_prefix_distribution_of_the_tail():
    source, suffix_root = source_of(TEXT, 6), naive_trie(TEXT[::-1], 6)
    data, symbols = gather(source, 30, 1), source.tokenizer.symbols
    unigram = np.array([TEXT.count(x) for x in symbols]) / len(TEXT)

    def count(piece):
        return sum(TEXT.startswith(piece, at) for at in range(len(TEXT)))

    for rank in data.ranks[::149]:
        path = TEXT[source.trie.starts[rank] :][:6]
        tail = path[-max(1, tail_length(suffix_root, path)) :]
        after, own = (np.array([count(piece + x) for x in symbols]) for piece in (tail, path))
        by_bayes = unigram * after / [TEXT.count(x) for x in symbols]  # P(x)·P_suffix(tail | x)
        raw = data.bayes_inverse(np.array([rank]), 0, leave_out=False)[0]
        np.testing.assert_allclose(raw, by_bayes / by_bayes.sum(), atol=1e-6)
        np.testing.assert_allclose(raw, after / after.sum(), atol=1e-6)
        smoothed = after - own + 2 * unigram
        np.testing.assert_allclose(
            data.bayes_inverse(np.array([rank]), 2)[0], smoothed / smoothed.sum(), atol=1e-6
        )
        before = np.array([count(x + tail) for x in symbols])
        features = [*(before / before.sum()), *(x == tail[-1] for x in symbols)]
        np.testing.assert_allclose(
            data.features[[data.tail[rank]]].toarray()[0], features, atol=1e-6
        )


@pytest.mark.parametrize("cycle_weight", [0, 0.7])
def test_bridge_gradients(cycle_weight):
    rng = np.random.default_rng(0)
    features, outgoing, inverse = (
        rng.dirichlet(np.ones(n), rows) for n, rows in ((9, 5), (7, 11), (7, 5))
    )
    targets, weights = rng.integers(7, size=5), [rng.normal(size=(9, 3)), rng.normal(size=(7, 3))]

    def plain(w_q, w_k):
        prefix = np.exp(log_softmax(features @ w_q @ (outgoing @ w_k).T / np.sqrt(3))) @ outgoing
        divergence = (prefix * np.log(prefix / inverse)).sum(axis=1)
        return (cycle_weight * divergence - np.log(prefix[range(5), targets])).mean()

    loss, *gradients = bridge_loss(
        *weights, sparse.csr_array(features), outgoing, targets, inverse, cycle_weight
    )
    before = plain(*weights)
    assert loss == pytest.approx(before)
    for weight, gradient in zip(weights, gradients, strict=True):
        for cell in np.ndindex(weight.shape):
            weight[cell] += 1e-6
            assert (plain(*weights) - before) / 1e-6 == pytest.approx(gradient[cell], abs=1e-5)
            weight[cell] -= 1e-6


def test_the_bridge_learns_and_draws_from_its_attention():
    class Listener(Workspace):
        def curve(self, name, step, value):
            curve.append(value)

    curve, source = [], source_of(TEXT, 3, Listener())
    router = router_of(source, "attention-bridge", {"bridge_steps": 150, "candidates": 44})
    assert np.mean(curve[-20:]) < curve[0] - 0.2
    sample, table = router.sample(600_000, 0, trace=True), router.table
    seams = np.flatnonzero(np.diff(sample.origins) != 1)
    tails = table["tail"][sample.origins[seams] // 256]
    tail = np.bincount(tails).argmax()
    following = sample.tokens[seams[tails == tail] + 1]
    expected = (
        np.exp(log_softmax(table["keys"] @ table["queries"][tail])) @ gather(source, 44, 2).outgoing
    )
    assert (
        abs(np.bincount(following, minlength=len(expected)) / len(following) - expected).sum() / 2
        < 0.04
    )


@pytest.mark.parametrize(
    "tables", [{"stop": 0, "target": 0}, {"stop": 4, "target": 9999}, {"stop": [1, 2], "target": 0}]
)
def test_a_routers_tables_are_checked_before_a_kernel_reads_them(tables):
    with pytest.raises(RunError, match="router"):
        Routes(source_of(TEXT, 4).trie, **tables)


@given(
    st.text("abc", min_size=1, max_size=150),
    st.text("abcd", min_size=8, max_size=60),
    st.integers(0, 150),
)
def test_diagnostics_match_a_plain_search(text, made_up, copied):
    sample, tokenizer = made_up + text[:copied] + made_up, CharTokenizer("abcd")
    found = copy_diagnostics(tokenizer.encode(sample), tokenizer.encode(text), Workspace())
    for size in (2, 4, 8):
        counts = grams(sample, size)
        assert found[f"real_{size}grams"] == pytest.approx(
            sum(n for g, n in counts.items() if g in text) / counts.total()
        )
    pieces, rest = 0, sample
    while rest:
        pieces, rest = (
            pieces + 1,
            rest[max(n for n in range(1, len(rest) + 1) if n == 1 or rest[:n] in text) :],
        )
    assert found["copied_length"] == pytest.approx(len(sample) / pieces)
