import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.fingerprint import code_fingerprint
from agpt_core.base.workspace import Workspace
from agpt_core.trie.options import BUILDERS
from agpt_core.trie.profile import profile_trie
from agpt_core.trie.radix import build_trie, children, find
from tests.support import encode, prose
from tests.support.oracles.tries import naive_trie
from tests.support.small_steps import small_steps

texts = st.text("ab", min_size=1, max_size=200) | st.text("abc 三", min_size=1, max_size=90)
steps = st.sampled_from([1, 3, 10, 1000])


@pytest.mark.parametrize("builder", ["sort", "compact"])
@pytest.mark.parametrize(
    ("text", "depth", "nodes", "edge_chars"),
    [
        ("abracadabra", 3, 9, 19),
        ("mississippi", 4, 12, 19),
        ("aaaaaaaa", 3, 2, 3),
        ("abcabcabd", 32, 6, 12),
    ],
)
def test_counts_of_the_original_builder(text, depth, nodes, edge_chars, builder):
    profile = profile_trie(build_trie(encode(text)[0], depth, builder=builder))
    assert (profile.radix_count, profile.total_edge_chars) == (nodes, edge_chars)


def all_nodes(trie, symbols):
    for symbol in range(symbols):
        for batch in trie.nodes(symbol):
            yield from zip(*(column.tolist() for column in batch), strict=True)


@given(texts, st.integers(1, 40), st.sampled_from(["sort", "compact"]), st.booleans(), steps)
def test_every_node_matches_a_naive_trie(text, depth, builder, reverse, step):
    tokens, tokenizer = encode(text)
    with small_steps(step):
        trie = build_trie(tokens, depth, builder=builder, reverse=reverse)
        nodes = list(all_nodes(trie, tokenizer.size))
        profile = profile_trie(trie)
    found = {}
    for first, mass, start, stop, fanout, entropy in nodes:
        at = trie.starts[first + mass - 1]
        path = tokenizer.decode(trie.tokens[at : at + stop])
        found[path] = (mass, start, fanout, pytest.approx(entropy, abs=1e-4))
    naive = list(naive_trie(text[::-1] if reverse else text, depth).below())
    assert {n.path: (n.mass, n.start, len(n.following), n.entropy) for n in naive} == found
    for d in range(1, depth + 1):
        crossing = [n for n in naive if n.start < d <= len(n.path)]
        assert profile.edge_chars[d - 1] == len(crossing)
        assert profile.nodes[d - 1] == sum(len(n.path) == d for n in crossing)
        branching = sum(n.mass for n in crossing if len(n.following) > 1)
        assert profile.branching[d - 1] == pytest.approx(branching / len(text))


@given(texts, st.integers(1, 9))
def test_browsing_matches_a_naive_trie(text, depth):
    tokens, tokenizer = encode(text)
    trie = build_trie(tokens, depth)
    root = naive_trie(text, depth)
    for naive in (root, *root.below()):
        node = find(trie, tokenizer.encode(naive.path[: naive.start + 1]))
        assert (tokenizer.decode(node.path), len(node.ranks)) == (naive.path, naive.mass)
        assert {
            tokenizer.decode([s]): len(ranks) for s, ranks in node.following.items()
        } == naive.following
        assert {tokenizer.decode(c.path) for c in children(trie, node)} == {
            c.path for c in naive.children.values()
        }
    assert find(trie, np.repeat(tokens[:1], depth + 1)) is None


@pytest.mark.parametrize("symbols", [2, 200, 5000, 65_000])
@pytest.mark.parametrize("depth", [1, 7, 250])
def test_starts_are_sorted_at_any_alphabet_and_depth(symbols, depth):
    rng = np.random.default_rng(0)
    tokens = np.tile(np.minimum(rng.zipf(1.3, 1500), symbols) - 1, 3).astype(np.uint16)
    paths = [tokens[at : at + depth + 1].tolist() for at in range(len(tokens))]
    built = [
        build_trie(tokens, depth, Workspace(3), builder=builder) for builder in ("sort", "compact")
    ]
    assert (
        built[0].starts.tolist()
        == built[1].starts.tolist()
        == sorted(range(len(tokens)), key=paths.__getitem__)
    )
    assert built[0].shared.tolist() == built[1].shared.tolist()


@pytest.mark.parametrize("builder", ["sort", "compact"])
@pytest.mark.parametrize("commonest_share", [0, 0.5, 0.97, 1])
@pytest.mark.parametrize("depth", [1, 12, 250])
def test_splitting_large_subtrees_changes_nothing(builder, commonest_share, depth):
    rng = np.random.default_rng(0)
    tokens = rng.integers(20, size=3000).astype(np.uint16)
    tokens[rng.random(3000) < commonest_share] = 7
    whole = build_trie(tokens, depth)
    with small_steps(50):
        split = build_trie(tokens, depth, Workspace(2), builder=builder)
    assert split.starts.tolist() == whole.starts.tolist()
    assert split.shared.tolist() == whole.shared.tolist()


def test_the_key_follows_the_builders_code():
    tokens = encode("abracadabra")[0]
    for builder, code in BUILDERS.items():
        assert code_fingerprint(code) in build_trie(tokens, 3, builder=builder).key.values()


def test_d_star_is_beyond_a_shallow_trie():
    tokens = encode(prose(20_000))[0]
    assert profile_trie(build_trie(tokens, 3)).d_star is None
    profile = profile_trie(build_trie(tokens, 60))
    assert profile.branching[profile.d_star - 1] < 0.01 <= profile.branching[profile.d_star - 2]
