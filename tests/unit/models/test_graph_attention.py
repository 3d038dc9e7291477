import tracemalloc
from functools import partial

import numpy as np
import pytest

from agpt_core.base.workspace import Workspace
from agpt_core.models import token_graph as graph
from agpt_core.models.graph_attention import GraphAttention
from agpt_core.models.kinds import GraphAttentionOptions, TrigramOptions
from agpt_core.models.trigram import TrigramMlp
from tests.support import encode, prose, random_windows
from tests.support.oracles import twins
from tests.support.scoring import logits_of, nll_of

TOKENS, TOKENIZER = encode(prose(5000))
SIZE = TOKENIZER.size
MODES = [
    {"attention": "geometric"},
    {"attention": "hybrid"},
    {"attention": "hybrid", "rope": False, "neighbours": 0},
    {"attention": "windowed", "window": 3, "neighbours": 11},
    *(
        {"attention": "mixed", "fraction": 0.4, "rule": rule}
        for rule in ("stride", "random", "entropy")
    ),
]


def make(**options):
    sizes = {"d_model": 11, "hidden": 9, "seq_len": 19, "curvature": True, "plasticity": True}
    model = GraphAttention(GraphAttentionOptions(**(sizes | options)), SIZE)
    model.build(TOKENS, Workspace())
    return model, twins.randomize(model)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_and_scores_match_the_twin(mode):
    model, weights = make(**mode)
    windows = random_windows(2, 20, SIZE)
    looks_back = model.looks_back(windows[:, :-1], model.options)
    twin = partial(
        twins.graph_attention, graph=model.graph, options=model.options, looks_back=looks_back
    )
    twins.assert_gradients_match(model, weights, windows, twin)
    np.testing.assert_allclose(
        logits_of(model, windows[:, :-1], 6), twin(weights, windows[:, :-1])[:, -6:], atol=1e-4
    )


@pytest.mark.parametrize("mode", MODES)
def test_no_mode_sees_the_future(mode):
    model, _ = make(**mode)
    windows = random_windows(2, 19, SIZE)
    before = logits_of(model, windows, 19).copy()
    windows[:, 12:] = random_windows(2, 7, SIZE, seed=1)
    np.testing.assert_array_equal(logits_of(model, windows, 19)[:, :12], before[:, :12])


@pytest.mark.parametrize(
    ("attention", "ignores"), [("geometric", True), ("windowed", False), ("hybrid", False)]
)
def test_only_geometric_ignores_earlier_tokens(attention, ignores):
    windows = random_windows(2, 19, SIZE)
    windows[:, -1] = 3
    first, second = logits_of(make(attention=attention)[0], windows, 1)
    assert (first == second).all() == ignores


@pytest.mark.parametrize("rule", ["stride", "random", "entropy"])
def test_mixed_runs_from_geometric_to_hybrid(rule):
    windows = random_windows(3, 19, SIZE)
    for fraction, attention in ((0, "geometric"), (1, "hybrid")):
        mixed, pure = (
            make(attention="mixed", fraction=fraction, rule=rule)[0],
            make(attention=attention)[0],
        )
        np.testing.assert_array_equal(logits_of(mixed, windows, 19), logits_of(pure, windows, 19))
    model, _ = make(attention="mixed", fraction=0.3, rule=rule)
    assert model.looks_back(TOKENS.reshape(-1, 50), model.options).mean() == pytest.approx(
        0.3, abs=0.1
    )


@pytest.mark.parametrize("attention", ["geometric", "windowed", "mixed"])
def test_memory_is_linear_in_the_context(attention):
    model, _ = make(attention=attention, seq_len=4096)
    tracemalloc.start()
    model.gradient(
        twins.batch_of(random_windows(1, 4097, SIZE)),
        model.parameters.views(model.parameters.flat.copy()),
        1.0,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096**2 / 2  # under half a byte for each pair of positions


def test_inference_follows_changed_weights():
    (model, _), windows = make(), random_windows(1, 19, SIZE)
    logits_of(model, windows, 1)
    other = make()[0]
    twins.randomize(other, seed=9)
    model.load(other.tensors())
    np.testing.assert_array_equal(logits_of(model, windows, 1), logits_of(other, windows, 1))


def test_divergence_is_zero_where_modes_coincide_and_gives_the_change_in_perplexity():
    (hybrid, _), windows = make(attention="hybrid", window=3), random_windows(4, 20, SIZE)
    rows = {(row[0], row[1]): row[2:] for row in hybrid.analyse(windows, SIZE)[0]["rows"]}
    assert rows["windowed", "3–4"] == pytest.approx([0, 0, 0], abs=1e-3)
    assert min(rows["windowed", "9–16"][:2] + rows["geometric", "2"][:2]) > 1e-4
    change = (
        nll_of(make(attention="geometric")[0], windows, 19, SIZE).mean()
        - nll_of(hybrid, windows, 19, SIZE).mean()
    )
    assert rows["geometric", "all"][2] == pytest.approx(100 * np.expm1(change), abs=0.01)


@pytest.mark.parametrize("kind", ["pmi", "transition"])
@pytest.mark.parametrize("size", [9, 60])
def test_substrate_and_neighbours_match_a_dense_computation(kind, size):
    rng = np.random.default_rng(0)
    tokens = (np.cumsum(rng.geometric(0.3, 6000)) % size).astype(np.uint16)
    tokens[::7] = rng.zipf(1.5, len(tokens[::7])) % size
    counts = np.zeros((size, size))
    np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    both = counts + counts.T
    with np.errstate(divide="ignore"):
        pmi = np.maximum(np.log(both * both.sum() / np.outer(both.sum(0), both.sum(0))), 0)
    left, values, _ = np.linalg.svd(pmi if kind == "pmi" else counts / counts.sum(1, keepdims=True))
    expected = (left * values)[:, :3] / np.linalg.norm(
        (left * values)[:, :3], axis=1, keepdims=True
    )
    points = graph.substrate(tokens, size, kind, 3, 1)
    np.testing.assert_allclose(points @ points.T, expected @ expected.T, atol=1e-5)
    distances = np.linalg.norm(points[:, None] - points, axis=-1) + 9 * np.eye(size)
    found = np.take_along_axis(distances, graph.nearest_neighbours(points, 4), axis=1)
    np.testing.assert_allclose(found, np.sort(distances)[:, :4], atol=1e-9)


def test_curvature_matches_its_definition():
    neighbours = np.random.default_rng(0).integers(SIZE, size=(SIZE, 6), dtype=np.int32)
    pairs, counts = np.unique(
        np.stack((TOKENS[:-1], TOKENS[1:]), axis=1), axis=0, return_counts=True
    )
    linked = [set() for _ in range(SIZE)]
    for u, v in pairs[counts >= 10]:
        linked[u].add(v)
        linked[v].add(u)
    for (u, column), found in np.ndenumerate(graph.curvature(TOKENS, neighbours)):
        a, b = linked[u], linked[neighbours[u, column]]
        assert found == pytest.approx(
            2 * len(a & b) / (len(a) + len(b)) - 1 if a or b else 0, abs=1e-6
        )


@pytest.mark.parametrize("text", ["aaaaaaaa", "abababab", "abcdefgh"])
def test_a_graph_is_built_from_any_text(text):
    tokens, tokenizer = encode(text)
    model = GraphAttention(GraphAttentionOptions(), tokenizer.size)
    model.build(tokens, Workspace())
    assert model.attended.shape == (tokenizer.size, min(5, tokenizer.size))
    assert (model.attended[:, 1:] != model.attended[:, :1]).all()


@pytest.mark.parametrize("attention", [None, "geometric", "windowed", "hybrid"])
def test_reach_is_how_many_earlier_tokens_a_prediction_depends_on(attention):
    if attention:
        model = GraphAttention(GraphAttentionOptions(seq_len=12, attention=attention), 9)
    else:
        model = TrigramMlp(TrigramOptions(seq_len=12), 9)
    model.initialize(0, "published")
    windows = np.ones((13, 12), np.uint16)
    np.fill_diagonal(windows, 2)
    *changed, unchanged = logits_of(model, windows, 1)
    assert sum(not np.allclose(one, unchanged, atol=1e-6) for one in changed) == model.reach
