import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.kernels import activations
from agpt_core.kernels.attention import attend, attend_backward, scratch_size
from agpt_core.kernels.bfloat16 import variants
from agpt_core.kernels.loss import cross_entropy
from agpt_core.kernels.matmul import (
    ADD,
    BIAS,
    GATE,
    RELU,
    TRANSPOSE_A,
    TRANSPOSE_B,
    product,
    sum_rows,
)
from agpt_core.kernels.muon import muon_step
from agpt_core.kernels.rows import add_with_dropout
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import Parameter, Parameters
from tests.support import ROOT
from tests.support.oracles.twins import activate, log_softmax

VARIANTS = variants()
sizes = st.integers(1, 40) | st.sampled_from([64, 257, 300, 530])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rounded(x):
    """To bfloat16's eight significant bits, with ties to even."""
    fraction, exponent = np.frexp(np.asarray(x, float))
    return np.ldexp(np.round(fraction * 256) / 256, exponent)


@pytest.mark.parametrize("is_mixed", [False, True])
@given(
    sizes,
    sizes | st.just(1031),
    sizes,
    st.sampled_from([0, ADD, BIAS, BIAS | RELU, BIAS | ADD, GATE]),
    st.sampled_from([0, TRANSPOSE_A, TRANSPOSE_B]),
)
def test_product_at_any_size(is_mixed, rows, depth, columns, flags, transposed):
    a, b, before = (
        normal(rows, depth),
        normal(depth, columns, seed=1),
        normal(rows, columns, seed=2),
    )
    extra = normal(rows if flags & GATE else 1, columns, seed=3)
    rounds = is_mixed and (rows, flags | transposed) != (1, BIAS)
    expected = rounded(a) @ rounded(b) if rounds else a.astype(float) @ b
    expected += before * bool(flags & ADD) + extra * bool(flags & BIAS)
    expected = (
        np.maximum(expected, 0)
        if flags & RELU
        else expected * (extra > 0)
        if flags & GATE
        else expected
    )
    fenced = np.append(before, np.float32([7] * 40))
    out = fenced[:-40].reshape(rows, columns)
    a, b = (
        x.T.copy() if transposed == flag else x for x, flag in ((a, TRANSPOSE_A), (b, TRANSPOSE_B))
    )
    (VARIANTS[product] if is_mixed else product)(a, b, out, flags | transposed, extra)
    np.testing.assert_allclose(out, expected, atol=3e-4)
    assert (fenced[-40:] == 7).all()


def test_bfloat16_rounds_ties_to_even_and_keeps_what_is_not_finite():
    values = np.float32([[1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 1e30, np.inf, np.nan]])
    out = np.empty_like(values)
    VARIANTS[product](np.float32([[1]]), values, out, 0, values)
    np.testing.assert_array_equal(out, [[1, 1 + 2**-6, -1 - 2**-7, rounded(1e30), np.inf, np.nan]])


def test_one_row_times_a_wide_output_layer():
    a, b, bias = np.maximum(normal(1, 13), 0), normal(13, 9001), normal(1, 9001)
    out = np.empty_like(bias)
    product(a, b, out, BIAS, bias)
    np.testing.assert_allclose(out, a.astype(float) @ b + bias, atol=1e-5)


@given(sizes, sizes)
def test_sum_rows(rows, width):
    x, out = normal(rows, width), normal(1, width)
    sum_rows(x, out)
    np.testing.assert_allclose(out[0], x.sum(axis=0, dtype=float), atol=2e-4)


@given(
    st.integers(1, 3),
    st.integers(1, 70),
    st.integers(1, 3),
    st.integers(1, 37),
    st.integers(0, 80),
    st.floats(0.1, 1),
)
def test_attention_and_its_gradient(batch, length, heads, size, reach, share):
    width, rows = heads * size, batch * length
    at = np.flatnonzero(np.append(np.random.default_rng(0).random(rows - 1) < share, True)).astype(
        np.int32
    )
    q, kv, d_out = (
        normal(len(at), width),
        normal(rows, 2 * width, seed=1),
        normal(len(at), width, seed=2),
    )
    distance = at[:, None] - np.arange(rows)
    allowed = (
        (distance >= 0) & (distance <= reach) & (at[:, None] // length == np.arange(rows) // length)
    )

    def twin(q, kv):
        k, v = kv.reshape(rows, 2, heads, size).transpose(1, 2, 0, 3)
        scores = q.reshape(-1, heads, size).transpose(1, 0, 2) @ k.swapaxes(1, 2) / np.sqrt(size)
        mixed = np.exp(log_softmax(np.where(allowed, scores, -np.inf))) @ v
        return mixed.transpose(1, 0, 2).reshape(-1, width)

    out, log_sums = np.empty_like(q), np.empty((heads, len(at)), np.float32)
    scratch = np.full(scratch_size(length, size), np.nan, np.float32)
    attend(q, kv, at, length, reach, out, log_sums, scratch)
    np.testing.assert_allclose(out, twin(q.astype(float), kv.astype(float)), atol=2e-5)
    d_q, d_kv = np.full_like(q, np.nan), np.zeros_like(kv)
    attend_backward(q, kv, at, length, reach, out, log_sums, d_out, d_q, d_kv, scratch)
    along_q, along_kv = (
        normal(*q.shape, seed=3).astype(float),
        normal(*kv.shape, seed=4).astype(float),
    )
    up, down = ((twin(q + e * along_q, kv + e * along_kv) * d_out).sum() for e in (1e-6, -1e-6))
    assert (d_q * along_q).sum() + (d_kv * along_kv).sum() == pytest.approx(
        (up - down) / 2e-6, abs=2e-3
    )


@given(st.integers(1, 2), st.integers(1, 70), st.integers(1, 3), st.integers(1, 37))
def test_mixed_attention_rounds_the_operands_of_each_product(batch, length, heads, size):
    rows, width = batch * length, heads * size
    qkv, d_out = normal(rows, 3 * width), normal(rows, width, seed=1)
    forward = qkv, qkv, np.arange(rows, dtype=np.int32), length, length
    out, log_sums = np.empty_like(d_out), np.empty((heads, rows), np.float32)
    fenced = np.full(scratch_size(length, size) + 40, np.nan, np.float32)
    d_qkv = np.zeros_like(qkv)
    VARIANTS[attend](*forward, out, log_sums, fenced[:-40])
    VARIANTS[attend_backward](*forward, out, log_sums, d_out, d_qkv, d_qkv, fenced[:-40])
    assert np.isnan(fenced[-40:]).all()

    def by_head(x):  # [parts, batch, heads, length, size]
        return x.astype(float).reshape(batch, length, -1, heads, size).transpose(2, 0, 3, 1, 4)

    def assert_is_product(found, weights, values):
        # A weight within float32's error of a tie may round the other way.
        allowed = (rounded(weights + 2e-5) - rounded(weights - 2e-5)) @ abs(rounded(values))
        assert (abs(found - rounded(weights) @ rounded(values)) <= allowed + 2e-5).all()

    (q, k, v), (mixed,), (d_mixed,) = by_head(qkv), by_head(out), by_head(d_out)
    scores = np.where(np.tri(length), rounded(q) @ rounded(k).swapaxes(2, 3) / size**0.5, -np.inf)
    exps = np.exp(scores - scores.max(-1, keepdims=True))
    sums = exps.sum(-1, keepdims=True)
    assert_is_product(mixed * sums, exps, v)
    d_probs = rounded(d_mixed) @ rounded(v).swapaxes(2, 3)
    d_scores = exps / sums * (d_probs - (mixed * d_mixed).sum(-1, keepdims=True)) / size**0.5
    d_q, d_k, d_v = by_head(d_qkv)
    assert_is_product(d_q, d_scores, k)
    assert_is_product(d_k, d_scores.swapaxes(2, 3), q)
    assert_is_product(d_v, (exps / sums).swapaxes(2, 3), d_mixed)


@given(sizes, st.sampled_from([1, 30]))
def test_cross_entropy_and_its_gradient(symbols, spread):
    logits, losses = normal(5, symbols) * spread, np.empty(5)
    targets = np.random.default_rng(0).integers(symbols, size=5, dtype=np.int32)
    expected = log_softmax(logits.astype(float))
    cross_entropy(logits, targets, symbols, 0.5, losses)
    np.testing.assert_allclose(losses, -expected[range(5), targets], rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(
        logits, 0.5 * (np.exp(expected) - np.eye(symbols)[targets]), atol=2e-6
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_logit_gives_a_non_finite_loss(poison):
    logits = normal(2, 21)
    logits[1, 13] = poison
    assert not np.isfinite(cross_entropy(logits, np.zeros(2, np.int32), 21, 1.0, np.empty(2)))


@pytest.mark.parametrize("kind", ["relu2", "gelu", "swiglu"])
@given(width=sizes, spread=st.sampled_from([1, 10, 1000]))
def test_activations_and_their_gradients(kind, width, spread):
    x = normal(3, 2 * width if kind == "swiglu" else width) * spread
    d_out = normal(3, width, seed=1)
    out = np.full_like(d_out, np.nan)
    d_x = np.full_like(x, np.nan)
    getattr(activations, kind)(x, out)
    getattr(activations, f"{kind}_backward")(x, d_out, d_x)
    exact = x.astype(float)
    np.testing.assert_allclose(out, activate(exact, kind), rtol=1e-4, atol=1e-5 * spread)
    for part in np.split(np.arange(x.shape[1]), x.shape[1] // width):
        move = np.zeros_like(exact)
        move[:, part] = 1e-6
        slope = (activate(exact + move, kind) - activate(exact - move, kind)) / 2e-6
        np.testing.assert_allclose(d_x[:, part], d_out * slope, rtol=1e-3, atol=1e-4 * spread)


def test_dropout_keeps_the_mean_and_keys_are_independent():
    first, second = np.zeros((2, 500, 201), np.float32)
    add_with_dropout(np.ones_like(first), 0.2, np.uint32(1), first)
    add_with_dropout(np.ones_like(first), 0.2, np.uint32(2), second)
    assert set(np.unique(first)) == {0, 1.25}
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.004)


def newton_schulz(x):
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize("shape", [(13, 37), (37, 13), (16, 16), (1, 5)])
def test_muons_first_update_is_newton_schulz(shape):
    x = normal(*shape) / np.linalg.norm(normal(*shape))
    weight = np.zeros_like(x)
    muon_step(weight, x.copy(), np.zeros_like(x), 5 / np.sqrt(max(shape)), 0.0, 1.0)
    np.testing.assert_allclose(-weight, newton_schulz(x.astype(float)), atol=2e-3)


@pytest.mark.parametrize("muon", [False, True])
def test_optimizer_follows_its_formulas(muon):
    parameters = Parameters(
        [
            Parameter("w", (7, 19), "hidden"),
            Parameter("e", (5, 3), "embedding"),
            Parameter("g", (1, 9), "gain"),
        ]
    )
    parameters.initialize(np.random.default_rng(0), "published")
    optimizer = Optimizer(parameters, 2, muon=muon, beta2=0.95, weight_decay=0.3, clip=1.0)
    expected = {name: [w.astype(float), 0, 0] for name, w in parameters.weights.items()}
    for step in range(1, 6):
        summed = {}
        for name, weight in parameters.weights.items():
            for shard in (0, 1):
                parameters.views(optimizer.gradients[shard])[name][:] = normal(
                    *weight.shape, seed=2 * step + shard
                )
            summed[name] = sum(
                parameters.views(row)[name].astype(float) for row in optimizer.gradients
            )
        measured = optimizer.step(step, 0.01)
        norm = np.sqrt(sum((g**2).sum() for g in summed.values()))
        assert measured == pytest.approx(norm, rel=1e-5)
        for name, (w, m, v) in expected.items():
            g = summed[name] / norm
            if muon and name == "w":
                m = 0.95 * m + g
                update = (
                    0.2 * np.sqrt(19) * newton_schulz((g + 0.95 * m) / np.linalg.norm(g + 0.95 * m))
                )
            else:
                m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
                update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.95**step)) + 1e-8)
            expected[name] = [w * (1 - 0.003 * (name != "g")) - 0.01 * update, m, v]
            np.testing.assert_allclose(parameters.weights[name], expected[name][0], atol=2e-5)


@pytest.mark.slow
def test_kernels_on_a_cpu_with_narrow_vectors():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    # A mixed run imports this module there too, and should not wait for the emulation to compile.
    code = "import agpt_core.kernels.bfloat16 as b; print(b.LANES, b.variants.cache_info().misses)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"4 0"
    files = [
        "kernels/test_kernels.py",
        "models/test_transformer.py",
        "models/test_graph_attention.py",
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "-k",
        "not narrow",
        *files,
    ]
    done = subprocess.run(
        command, env=environment, cwd=ROOT / "tests/unit", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
