"""Plain float64 twins of the models. Their gradients come from central differences."""

import numpy as np

from agpt_core.nn.batch import Batch, Text


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def norm(w, name, x, kind):
    if kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return unit * w[f"{name}.gain"] + w.get(f"{name}.bias", 0)


def activate(x, kind):
    if kind == "swiglu":
        gate, value = np.split(x, 2, axis=-1)
        return gate * (1 + np.tanh(gate / 2)) / 2 * value
    if kind == "gelu":
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return np.maximum(x, 0) ** {"relu": 1, "relu2": 2}[kind]


def linear(w, name, x):
    return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def rope(x, positions):
    out, size = x.copy(), x.shape[-1]
    for i in range(size // 2):
        angle = positions / 10000 ** (2 * i / size)
        a, b = x[..., 2 * i], x[..., 2 * i + 1]
        out[..., 2 * i] = a * np.cos(angle) - b * np.sin(angle)
        out[..., 2 * i + 1] = a * np.sin(angle) + b * np.cos(angle)
    return out


def counts_in(w, counts):
    """`counts` holds the dense features of `oracles.counts`, for each position of the windows."""
    x = counts.summary @ w["counts.summary"]
    if "counts.prior" in w:
        x = x + np.sqrt(counts.prior) @ w["counts.prior"]
    if "counts.followers" in w:
        table = w["counts.followers"].reshape(*counts.shares.shape[-2:], -1)
        x = x + np.einsum("btvk,vkd->btd", counts.shares, table)
    return x


def counts_out(w, counts, h):
    gates = linear(w, "counts.gates", h)
    logits = 0
    if "counts.prior" in w:
        logits = gates[..., :1] * np.log(counts.prior)
        gates = gates[..., 1:]
    strengths = counts.strengths.reshape(*counts.strengths.shape[:3], -1)
    return logits + np.einsum("btg,btvg->btv", gates, strengths)


def blocks(w, x, options, mask):
    """From the first block's input to the final normed state."""
    batch, length, _ = x.shape
    positions = np.arange(length)
    for block in (f"block{n}" for n in range(options.n_layers)):
        qkv = linear(w, f"{block}.qkv", norm(w, f"{block}.norm1", x, options.norm))
        q, k, v = qkv.reshape(batch, length, 3, options.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = rope(q, positions) @ rope(k, positions).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
        mixed = np.exp(log_softmax(np.where(np.tri(length), scores, -np.inf))) @ v
        mixed = mixed.transpose(0, 2, 1, 3).reshape(x.shape)
        x = x + linear(w, f"{block}.out", mixed) * mask(f"{block}.out")
        up = linear(w, f"{block}.up", norm(w, f"{block}.norm2", x, options.norm))
        x = x + linear(w, f"{block}.down", activate(up, options.mlp)) * mask(f"{block}.down")
    return norm(w, "norm", x, options.norm)


def transformer(w, windows, options, mask=lambda name: 1, counts=None):
    x = w["embedding"][windows]
    if counts:
        x = x + counts_in(w, counts)
    x = blocks(w, x * mask("embedding"), options, mask)
    head = w["embedding"].T if options.tied else w["head.weight"]
    logits = x @ head + w.get("head.bias", 0)
    return logits + counts_out(w, counts, x) if counts else logits


def mlp(w, x):
    return linear(w, "head", np.maximum(linear(w, "up", x), 0))


def trigram(w, windows):
    before = np.roll(windows, 1, axis=1)
    before[:, 0] = len(w["embedding"]) - 1
    return mlp(w, np.concatenate((w["embedding"][before], w["embedding"][windows]), axis=-1))


def graph_attention(w, windows, graph, options, looks_back):
    q, k, v = np.split(w["embedding"] @ w["qkv.weight"], 3, axis=1)
    turn = rope if options.rope else lambda x, _: x
    hidden = np.zeros((*windows.shape, q.shape[1]))
    for (b, t), token in np.ndenumerate(windows):
        reach = options.window if options.attention == "windowed" else t
        places = np.arange(max(0, t - reach) if looks_back[b, t] else t, t + 1)
        neighbours = graph["neighbours"][token]
        entries = np.concatenate((windows[b, places], neighbours))
        at = np.concatenate((places, np.full(len(neighbours), t)))
        scores = turn(k[entries], at) @ turn(q[token], t) / np.sqrt(q.shape[1])
        if options.curvature:
            scores[len(places) :] += w["curvature_scale"][0] * graph["curvature"][token]
        if options.plasticity:
            scores[len(places) :] += w["plasticity"][token]
        hidden[b, t] = w["embedding"][token] + np.exp(log_softmax(scores)) @ v[entries]
    return mlp(w, hidden)


def mean_loss(logits, targets):
    return -np.take_along_axis(log_softmax(logits), targets[..., None].astype(int), -1).mean()


def randomize(model, seed=0):
    """Gains and biases too, so that no term of a gradient is hidden by a 0 or a 1."""
    rng = np.random.default_rng(seed)
    model.parameters.initialize(rng, "published")
    for weight in model.parameters.weights.values():
        weight += rng.normal(0, 0.2, weight.shape).astype(np.float32)
    return {name: w.astype(np.float64) for name, w in model.parameters.weights.items()}


def batch_of(windows):
    """[batch, length + 1] windows, laid end to end as one text."""
    starts = np.arange(len(windows)) * windows.shape[1]
    return Batch(Text(windows.reshape(-1)), starts, windows.shape[1] - 1)


def assert_gradients_match(model, weights, windows, twin, batch=None, **dropout):
    """Each tensor, along a random direction and at its steepest cell."""
    flat = np.full_like(model.parameters.flat, np.nan)
    gradients = model.parameters.views(flat)
    loss = model.gradient(batch or batch_of(windows), gradients, 1 / windows[:, 1:].size, **dropout)
    assert_gradients_are(gradients, loss, weights, windows, twin)


def assert_gradients_are(gradients, loss, weights, windows, twin):
    rng = np.random.default_rng(1)

    def loss_at(changed):
        return mean_loss(twin(weights | changed, windows[:, :-1]), windows[:, 1:])

    np.testing.assert_allclose(loss, loss_at({}), rtol=2e-5)
    for name, gradient in gradients.items():
        steepest = np.abs(gradient) == np.abs(gradient).max(initial=0)
        for direction in (rng.normal(size=gradient.shape), steepest.astype(float)):
            up, down = (loss_at({name: weights[name] + e * direction}) for e in (1e-7, -1e-7))
            tolerance = 3e-4 * np.linalg.norm(gradient) + 1e-6
            assert abs((gradient * direction).sum() - (up - down) / 2e-7) < tolerance, name
