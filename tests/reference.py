"""The formulas again, in float64 numpy and one example at a time. Nothing here uses cil_jax."""

import math

import numpy as np


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def softmax(z):
    return np.exp(z - z.max()) / np.exp(z - z.max()).sum()


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def gradient(function, x, step=1e-6):
    """Central differences of a scalar function."""
    found = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        found[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return found


def cross_entropy(logits, labels):
    return np.array([-np.log(softmax(z)[y]) for z, y in zip(logits, labels)])


def smoothed(loss_at, labels, classes, share):
    """The expected loss, if `share` of the labels were drawn at random."""
    at_random = np.mean([loss_at(np.full(len(labels), y)) for y in range(classes)], 0)
    return (1 - share) * loss_at(labels) + share * at_random


def cosine(rows, features):
    return np.array([[16 * unit(f) @ unit(w) for w in rows] for f in features])


def local_similarity(proxies, features):
    def similarity(f, own):
        d = np.array([-2 * (1 - unit(f) @ unit(w)) for w in own])
        return softmax(d) @ d

    return np.array([[similarity(f, own) for own in proxies] for f in features])


def nca(similarities, eta, labels):
    shifted = [eta * s - (eta * s).max() for s in similarities]
    return np.array(
        [-v[y] + np.log1p(np.exp(np.delete(v, y)).sum()) for v, y in zip(shifted, labels)]
    )


def spatial(student, teacher):
    def pooled(tap):
        return unit(np.append((tap**2).sum(0), (tap**2).sum(1)))

    distances = [
        [np.linalg.norm(pooled(s) - pooled(t)) for s, t in zip(*taps)]
        for taps in zip(student, teacher)
    ]
    return np.mean(distances, 0)


def flat(student, teacher):
    return np.array([1 - unit(s) @ unit(t) for s, t in zip(student, teacher)])


def softened(student, teacher):
    return np.array([-softmax(t / 2) @ np.log(softmax(s / 2)) for s, t in zip(student, teacher)])


def icarl(logits, labels, teacher):
    losses = []
    for z, y, q in zip(logits, labels, teacher):
        target = np.array([sigmoid(q[c]) if c < len(q) else float(c == y) for c in range(len(z))])
        losses.append(-np.mean(target * np.log(sigmoid(z)) + (1 - target) * np.log(sigmoid(-z))))
    return np.array(losses)


def routing(logits, sizes, tasks):
    best = np.array([[part.max() for part in np.split(z, np.cumsum(sizes)[:-1])] for z in logits])
    losses = cross_entropy(best, tasks)
    return sum(losses[tasks == task].mean() for task in set(tasks)) / len(sizes)


def fused(delta, heads, sizes, raw, combiner, scale=1.0):
    """One example's logits, from raw features [branches, dim]."""
    h = [4 * unit(f) * (scale if d else 1) for d, f in enumerate(raw)]
    z = [4 * unit(rows) @ h[d] for d, rows in enumerate(np.split(heads, np.cumsum(sizes)[:-1]))]
    inputs = h if combiner == "transfer" else [part / 4 for part in z]
    blocks = np.split(delta, np.cumsum([len(part) for part in inputs])[:-1], 1)
    owner = np.repeat(range(len(sizes)), sizes)
    return np.concatenate(z) + sum((owner != d) * (blocks[d] @ inputs[d]) for d in range(len(h)))


def fusion_loss(delta, heads, sizes, features, labels, alpha, beta, combiner):
    tasks = np.repeat(range(len(sizes)), sizes)[labels]
    logits = [
        fused(delta, heads, sizes, f, combiner, 1 if task else beta)
        for f, task in zip(features, tasks)
    ]
    return (1 - alpha) * cross_entropy(logits, labels).mean() + alpha * routing(
        logits, sizes, tasks
    )


def herd(features, count):
    features, chosen = unit(features), []
    direction = mean = features.mean(0)
    for _ in range(1000):
        best = int(np.argmax(features @ direction))
        direction = direction + mean - features[best]
        chosen += [best] * (best not in chosen)
        if len(chosen) == min(count, len(features)):
            break
    return chosen


def herd_without_repeats(features, count):
    chosen = []
    while len(chosen) < min(count, len(features)):
        gaps = {
            i: np.linalg.norm(features.mean(0) - features[[*chosen, i]].mean(0))
            for i in range(len(features))
            if i not in chosen
        }
        chosen.append(min(gaps, key=gaps.get))
    return chosen


def among_new(logits, labels, old):
    def one(z, y):
        if len(z) - old == 1:
            return -np.log(softmax(z)[y])
        return -np.log(softmax(z[:old])[y] if y < old else softmax(z[old:])[y - old])

    return np.array([one(z, y) for z, y in zip(logits, labels)])


def weighted_softened(student, teacher, weights):
    targets = [softmax(t / 2) * weights for t in teacher]
    return np.array([-q / q.sum() @ np.log(softmax(s / 2)) for s, q in zip(student, targets)])


def margin_ranking(cosines, labels, old):
    hinges = [
        max(0, 0.5 - c[y] + rival)
        for c, y in zip(cosines, labels)
        for rival in sorted(c[old:])[-2:]
        if y < old
    ]
    return np.mean(hinges) if hinges else 0.0


def task_normalised(logits, labels, sizes):
    def length(z):
        return np.mean([np.linalg.norm(part) for part in np.split(z, np.cumsum(sizes)[:-1])])

    return cross_entropy([z / (0.1 * (length(z) + 1e-7)) for z in logits], labels)


def ridge(h, labels, classes, penalty):
    """Rows [classes, width], as a least-squares problem with no Gram matrix."""
    width = h.shape[1]
    inputs = np.concatenate([h, penalty**0.5 * np.eye(width)])
    targets = np.concatenate([np.eye(classes)[labels], np.zeros((width, classes))])
    return np.linalg.lstsq(inputs, targets)[0].T


def fecam(members, query, roots, shrinkages, diagonal, off_diagonal):
    """A query's distance to the class with these features."""
    shaped = np.sqrt(members) if roots else unit(members)
    covariance = np.cov(shaped.T)
    eye = np.eye(len(query))
    for _ in range(shrinkages):
        off = covariance[(eye == 0) & (covariance != 0)].mean()
        on = np.diag(covariance).mean()
        covariance = covariance + diagonal * on * eye + off_diagonal * off * (1 - eye)
    scale = np.diag(np.diag(covariance) ** -0.5)
    if roots:
        e = unit(np.sqrt(query)) - unit(np.sqrt(members.mean(0)))
    else:
        e = unit(query) - shaped.mean(0)
    return e @ np.linalg.solve(scale @ covariance @ scale, e)


def backward_transfer(matrix):
    """From the accuracies [step, task]."""
    return np.mean((matrix[-1] - np.diag(matrix))[:-1])


def transformer(params, image, heads, tokens=None, prefixes=None, beside=None, tanh=False):
    """One image and one head at a time, in float64. The additions are dicts by a block's index.

    It returns every token after the final norm, and each block's input to attention.
    """

    def norm(layer, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * layer["scale"] + layer["bias"]

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def gelu(x):
        if tanh:
            return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
        return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2

    embed = params["embed"]
    side = math.isqrt(len(embed["patches"]["kernel"]) // 3)
    corners = range(0, len(image), side)
    patches = [
        image[i : i + side, j : j + side].astype(float).ravel() for i in corners for j in corners
    ]
    x = np.vstack([embed["token"], dense(embed["patches"], patches)]) + embed["positions"]
    inputs = []
    for index in range(len(params) - 2):
        block = params[f"block{index:02d}"]
        if index in (tokens or {}):
            x = np.vstack([x[: -len(patches)], tokens[index], x[-len(patches) :]])
        inputs.append(norm(block["norm1"], x))
        q, k, v = np.hsplit(dense(block["qkv"], inputs[-1]), 3)
        if index in (prefixes or {}):
            k, v = np.vstack([prefixes[index][0], k]), np.vstack([prefixes[index][1], v])
        mixed = []
        for its_q, its_k, its_v in zip(*(np.hsplit(each, heads) for each in (q, k, v))):
            scores = np.exp(its_q @ its_k.T / its_q.shape[1] ** 0.5)
            mixed.append(scores / scores.sum(1, keepdims=True) @ its_v)
        x = x + block.get("gain1", 1) * dense(block["mix"], np.hstack(mixed))
        added = beside[index](x) if index in (beside or {}) else 0
        hidden = gelu(dense(block["up"], norm(block["norm2"], x)))
        x = x + block.get("gain2", 1) * dense(block["down"], hidden) + added
    return norm(params["norm"], x), inputs


def with_low_rank(params, updates):
    """The weights, with `updates[block][projection] = (down, up)` multiplied out and added."""
    params = dict(params)
    for index, pairs in updates.items():
        block = params[f"block{index:02d}"]
        weights = dict(zip(("query", "key", "value"), np.hsplit(block["qkv"]["kernel"], 3)))
        for name, (down, up) in pairs.items():
            weights[name] = weights[name] + down.astype(float) @ up
        qkv = block["qkv"] | {"kernel": np.hstack([*weights.values()])}
        params[f"block{index:02d}"] = block | {"qkv": qkv}
    return params
