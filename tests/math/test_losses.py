import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close

from cil_jax import Batch
from cil_jax._devices.sharding import AXIS
from cil_jax._math import heads, losses
from cil_jax._methods import bic, common, der, foster, icarl, lucir, lwf, podnet, slca
from cil_jax._methods.fusion import combiners

normal = np.random.default_rng(0).normal
LABELS, TASKS = np.array([0, 4, 2, 2]), np.array([0, 1, 0, 0])
OLD, OTHER, PROXIES = normal(size=(4, 3)), normal(size=(4, 5)), normal(size=(3, 2, 5))
TAP = normal(size=(2, 3, 2, 2))


def bic_correction(z, alpha, beta):
    corrected = np.concatenate([z[:, :3], alpha * z[:, 3:] + beta], 1)
    return reference.cross_entropy(corrected, LABELS) + 0.05 * beta**2


WEIGHTS = np.array([1.2, 1.1, 1.3, 0.6, 0.8])
WIDE = {"weight": normal(size=(5, 10)), "bias": normal(size=5)}
NARROW = {"weight": normal(size=(5, 5)), "bias": normal(size=5)}
TEACHER = {"weight": normal(size=(3, 5)), "bias": normal(size=3)}


def linear(head, *features):
    return np.hstack(features) @ head["weight"].T + head["bias"]


def boosting(new):
    logits = linear(WIDE, OTHER, new)
    return (
        reference.cross_entropy(logits / WEIGHTS, LABELS)
        + reference.cross_entropy(linear(NARROW, new), LABELS)
        + reference.softened(logits[:, :3], linear(TEACHER, OTHER))
    )


def margin_on_two_devices(cosines, old):
    """The last image is padding, so the devices have unequal counts of old ones."""
    weights = np.float32([1, 1, 1, 0]) / 3
    parts = (x.reshape(2, 2, *x.shape[1:]) for x in (cosines, LABELS, weights))
    losses = jax.vmap(lambda *part: lucir.margin_ranking(*part, old), axis_name=AXIS)(*parts)
    return losses.ravel() @ weights


# name: (ours, the reference, the shape of the argument that is differentiated)
CASES = {
    "cross_entropy": (
        lambda z: losses.cross_entropy(z, LABELS),
        lambda z: reference.cross_entropy(z, LABELS),
        (4, 5),
    ),
    "routing": (
        lambda z: combiners.routing(z, (3, 1, 1), TASKS, jnp.full(4, 0.25)).mean(),
        lambda z: reference.routing(z, (3, 1, 1), TASKS),
        (4, 5),
    ),
    "nca": (lambda s: podnet.nca(s, 2.5, LABELS), lambda s: reference.nca(s, 2.5, LABELS), (4, 5)),
    "nca_eta": (
        lambda e: podnet.nca(OTHER, e, LABELS),
        lambda e: reference.nca(OTHER, e, LABELS),
        (),
    ),
    "spatial": (
        lambda h: podnet.spatial_distillation([h, h[:, 1:]], [TAP, TAP[:, :2]]),
        lambda h: reference.spatial([h, h[:, 1:]], [TAP, TAP[:, :2]]),
        TAP.shape,
    ),
    "flat": (
        lambda f: common.flat_distillation(f, OTHER),
        lambda f: reference.flat(f, OTHER),
        (4, 5),
    ),
    "softened": (
        lambda z: common.softened_distillation(z, OLD),
        lambda z: reference.softened(z, OLD),
        (4, 3),
    ),
    "icarl": (
        lambda z: icarl.binary_distillation(z, LABELS, OLD),
        lambda z: reference.icarl(z, LABELS, OLD),
        (4, 5),
    ),
    "smoothed_cross_entropy": (
        lambda z: losses.cross_entropy(z, LABELS, 0.2),
        lambda z: reference.smoothed(lambda y: reference.cross_entropy(z, y), LABELS, 5, 0.2),
        (4, 5),
    ),
    "smoothed_nca": (
        lambda s: podnet.nca(s, 2.5, LABELS, 0.2),
        lambda s: reference.smoothed(lambda y: reference.nca(s, 2.5, y), LABELS, 5, 0.2),
        (4, 5),
    ),
    "smoothed_icarl": (
        lambda z: icarl.binary_distillation(z, LABELS, OLD, 0.2),
        lambda z: reference.smoothed(lambda y: reference.icarl(z, y, OLD), LABELS, 5, 0.2),
        (4, 5),
    ),
    "bic_correction": (
        lambda p: bic.correction_loss(
            {"alpha": p[0], "beta": p[1]}, {}, {"first": 3}, Batch(logits=OTHER, labels=LABELS)
        )[0],
        lambda p: bic_correction(OTHER, *p),
        (2,),
    ),
    "wa": (
        lambda z: common.distilled_cross_entropy(z, LABELS, OLD),
        lambda z: (
            0.4 * reference.cross_entropy(z, LABELS) + 0.6 * reference.softened(z[:, :3], OLD)
        ),
        (4, 5),
    ),
    "known_classes_alone": (
        lambda z: common.distilled_cross_entropy(z, LABELS, OTHER),
        lambda z: (reference.cross_entropy(z, LABELS) + 5 * reference.softened(z, OTHER)) / 6,
        (4, 5),
    ),
    "among_new_from_the_first": (
        lambda z: common.cross_entropy_among_new(z, LABELS, 2),
        lambda z: reference.among_new(z, LABELS, 2),
        (4, 5),
    ),
    "lwf": (
        lambda z: lwf.objective(z, LABELS, OLD, 3.0),
        lambda z: reference.among_new(z, LABELS, 3) + 3 * reference.softened(z[:, :3], OLD),
        (4, 5),
    ),
    "lone_new_class": (
        lambda z: common.cross_entropy_among_new(z, LABELS, 4),
        lambda z: reference.among_new(z, LABELS, 4),
        (4, 5),
    ),
    "lucir_margin": (
        lambda c: margin_on_two_devices(c, 3),
        lambda c: reference.margin_ranking(c[:3], LABELS[:3], 3),
        (4, 7),
    ),
    "lucir_margin_of_one_new_class": (
        lambda c: margin_on_two_devices(c, 4),
        lambda c: reference.margin_ranking(c[:3], LABELS[:3], 4),
        (4, 5),
    ),
    "der": (
        lambda f: der.objective(WIDE | {"auxiliary": TEACHER["weight"]}, OTHER, f, LABELS, 0),
        lambda f: (
            reference.cross_entropy(np.hstack([OTHER, f]) @ WIDE["weight"].T, LABELS)
            + reference.cross_entropy(f @ TEACHER["weight"].T, [0, 2, 0, 0])
        ),
        (4, 5),
    ),
    "der_balance": (
        lambda w: der.balance_loss({"weight": w}, {}, 5.0, Batch(features=OTHER, labels=LABELS))[0],
        lambda w: reference.cross_entropy(OTHER @ w.T / 5, LABELS),
        (5, 5),
    ),
    "foster_boosting": (
        lambda f: foster.boosting_objective(
            {"joint": WIDE, "alone": NARROW},
            {"teacher": {"head": TEACHER}, "weights": WEIGHTS},
            OTHER,
            f,
            LABELS,
        ),
        boosting,
        (4, 5),
    ),
    "foster_compression": (
        lambda z: common.softened_distillation(z, OTHER, WEIGHTS),
        lambda z: reference.weighted_softened(z, OTHER, WEIGHTS),
        (4, 5),
    ),
    "slca_alignment": (
        lambda z: slca.normalised_cross_entropy(z, LABELS, (0, 3, 5)),
        lambda z: reference.task_normalised(z, LABELS, (3, 2)),
        (4, 5),
    ),
    "cosine_rows": (lambda w: heads.cosine(w, OTHER), lambda w: reference.cosine(w, OTHER), (3, 5)),
    "cosine_features": (
        lambda f: heads.cosine(OTHER, f),
        lambda f: reference.cosine(OTHER, f),
        (3, 5),
    ),
    "linear": (
        lambda w: heads.linear({"weight": w, "bias": w[:, 0]}, OTHER),
        lambda w: np.array([[row @ f + row[0] for row in w] for f in OTHER]),
        (3, 5),
    ),
    "proxies": (
        lambda w: podnet.local_similarity(w, OTHER),
        lambda w: reference.local_similarity(w, OTHER),
        PROXIES.shape,
    ),
    "proxy_features": (
        lambda f: podnet.local_similarity(PROXIES, f),
        lambda f: reference.local_similarity(PROXIES, f),
        (4, 5),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_numpy(name):
    ours, theirs, shape = CASES[name]
    rng = np.random.default_rng(1)
    x = np.array(rng.normal(size=shape))
    weights = rng.normal(size=np.shape(theirs(x)))
    found = jax.jit(lambda x: (ours(x), jax.grad(lambda x: jnp.sum(weights * ours(x)))(x)))(x)
    expected = theirs(x), reference.gradient(lambda x: np.sum(weights * theirs(x)), x)
    assert_close(found, expected, 1e-5)


def test_a_tied_maximum_gives_its_gradient_to_the_first():
    gradient = jax.jit(jax.grad(losses.largest))(np.float32([1, 3, 3]))
    assert gradient.tolist() == [0, 1, 0]


def test_podnet_matches_its_authors_vectors(shared):
    v = np.load(shared / "vectors/podnet.npz")
    taps = ([v[f"{side}_tap{i}"] for i in (0, 1)] for side in ("student", "teacher"))
    found = {
        "spatial": podnet.spatial_distillation(*taps).mean(),
        "flat": common.flat_distillation(v["student_features"], v["teacher_features"]).mean(),
        "similarities": podnet.local_similarity(v["proxies"], v["student_features"]),
        "nca": podnet.nca(v["similarities"], v["eta"], v["labels"]).mean(),
    }
    assert_close(found, {name: v[name] for name in found}, 1e-5)


@pytest.mark.parametrize("tap", [TAP, 0 * TAP], ids=["equal", "dead"])
def test_podnet_gradient_is_finite_when_student_equals_teacher(tap):
    def distilled(student):
        flat = common.flat_distillation(student[:, 0, 0], tap[:, 0, 0])
        return jnp.sum(podnet.spatial_distillation([student], [tap]) + flat)

    assert np.isfinite(jax.jit(jax.grad(distilled))(tap)).all()


def test_padding_does_not_count_in_the_routing_loss():
    weights = jnp.array([1, 1, 1, 0]) / 3
    found = combiners.routing(OTHER, (3, 2), TASKS, weights) @ weights
    assert found == pytest.approx(reference.routing(OTHER[:3], (3, 2), TASKS[:3]), 1e-5)


def test_nearest_mean_picks_the_nearest_prototype():
    features, prototypes = normal(size=(50, 5)), reference.unit(OTHER)
    distances = np.linalg.norm(reference.unit(features)[:, None] - prototypes, axis=2)
    found = common.nearest_mean({"prototypes": prototypes}, features)
    np.testing.assert_array_equal(found.argmax(1), distances.argmin(1))
