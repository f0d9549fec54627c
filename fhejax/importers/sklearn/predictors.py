"""Linear models, networks, support vector machines, k-means and naive Bayes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax.importers import scores
from fhejax.importers.columns import Columns
from fhejax.importers.sklearn.rules import (
    Method,
    Methods,
    classifier,
    floats,
    logistic,
    method,
    read,
    rule,
    squeezed,
    unsupported,
)

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "exp": jnp.exp,
    "identity": lambda x: x,
    "logistic": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


def _affine(weights: Any, offsets: Any) -> Method:
    weights, offsets = floats(weights).T, floats(offsets)
    offsets = offsets.reshape(()) if weights.ndim == 1 else offsets
    return lambda x: x.array @ weights + offsets


@rule(
    "LinearRegression Ridge RidgeCV Lasso LassoCV ElasticNet ElasticNetCV Lars LarsCV LassoLars LassoLarsCV "
    "LassoLarsIC MultiTaskLasso MultiTaskElasticNet OrthogonalMatchingPursuit BayesianRidge ARDRegression "
    "HuberRegressor QuantileRegressor TheilSenRegressor SGDRegressor LinearSVR"
)
def linear_regressor(estimator: Any) -> Methods:
    return Methods({"predict": _affine(estimator.coef_, estimator.intercept_)})


@rule("PoissonRegressor GammaRegressor TweedieRegressor")
def generalized_linear(estimator: Any) -> Methods:
    raw, link = _affine(estimator.coef_, estimator.intercept_), getattr(estimator, "link", "log")
    is_linear = link == "identity" or (link == "auto" and estimator.power <= 0)
    return Methods({"predict": raw if is_linear else lambda x: jnp.exp(raw(x))})


def _one_against_rest(raw: Any) -> Any:
    if raw.shape[-1] == 1:
        return logistic(raw)
    return jax.nn.softmax(jax.nn.log_sigmoid(raw))  # each sigmoid over their sum, which can be tiny


@rule(
    "LogisticRegression LogisticRegressionCV LinearDiscriminantAnalysis LinearSVC RidgeClassifier RidgeClassifierCV "
    "SGDClassifier Perceptron"
)
def linear_classifier(estimator: Any) -> Methods:
    weights = np.atleast_2d(floats(estimator.coef_))
    if len(weights) != (1 if len(estimator.classes_) == 2 else len(estimator.classes_)):
        raise unsupported(estimator, "it gives several labels for a row. Fit a model for each")
    raw, loss = _affine(weights, estimator.intercept_), getattr(estimator, "loss", None)
    if loss == "modified_huber":
        return classifier(estimator.classes_, raw, 'use loss="log_loss" for probabilities')
    kind = getattr(estimator, "multi_class", "")  # in scikit-learn before 1.8
    if kind == "multinomial" and len(weights) == 1:  # the first class has the opposite score
        return classifier(estimator.classes_, raw, lambda found: logistic(2 * found))
    apart = kind == "ovr" or getattr(estimator, "solver", "") == "liblinear"
    return classifier(estimator.classes_, raw, _one_against_rest if apart or loss else logistic)


def _network(estimator: Any) -> Method:
    *hidden, last = (
        (floats(w), floats(b)) for w, b in zip(estimator.coefs_, estimator.intercepts_, strict=True)
    )
    activation = _ACTIVATIONS[estimator.activation]

    def raw(columns: Columns) -> Any:
        x = columns.array
        for weights, offsets in hidden:
            x = activation(x @ weights + offsets)
        return x @ last[0] + last[1]

    return raw


@rule("MLPRegressor")
def network_regressor(estimator: Any) -> Methods:
    raw, activation = _network(estimator), _ACTIVATIONS[estimator.out_activation_]
    return Methods({"predict": lambda x: squeezed(activation(raw(x)))})


@rule("MLPClassifier")
def network_classifier(estimator: Any) -> Methods:
    raw = _network(estimator)
    if estimator.out_activation_ == "logistic" and estimator.n_outputs_ > 1:  # several labels for a row
        return Methods(
            {
                "predict": lambda x: (raw(x) > 0).astype(float),
                "predict_proba": lambda x: jax.nn.sigmoid(raw(x)),
            }
        )
    return classifier(estimator.classes_, raw)


def _margins(estimator: Any, weights: np.ndarray) -> Method:
    if (kind := estimator.kernel) not in ("linear", "poly", "rbf", "sigmoid"):
        raise unsupported(estimator, "its kernel is not linear, poly, rbf or sigmoid")
    vectors, offsets = floats(estimator.support_vectors_), floats(estimator.intercept_)
    if kind == "linear":
        return _affine(weights.T @ vectors, offsets)
    parameters = (
        float(estimator._gamma),
        estimator.coef0,
        estimator.degree,
    )  # no public name has gamma="scale"
    return lambda x: scores.kernel(x.array, vectors, kind, *parameters) @ weights + offsets


@rule("SVR NuSVR")
def support_vector_regressor(estimator: Any) -> Methods:
    raw = _margins(estimator, floats(estimator.dual_coef_).T)
    return Methods({"predict": lambda x: squeezed(raw(x))})


@rule("SVC NuSVC")
def support_vector_classifier(estimator: Any) -> Methods:
    classes, coefficients = np.array(estimator.classes_), floats(estimator.dual_coef_)
    searches = (
        "libsvm finds probabilities by a search that stops early. Use decision_function, or "
        "CalibratedClassifierCV(SVC(), ensemble=False)"
    )
    if (count := len(classes)) == 2:
        return classifier(classes, _margins(estimator, coefficients.T), searches)
    margins = _margins(estimator, scores.pair_weights(coefficients, estimator.n_support_))

    def by_class(x: Columns) -> Any:
        """The votes, and as a fraction of one the sum of the class's margins."""
        sums = (found := margins(x)) @ scores.pairs(count)
        return scores.votes(found >= 0, count) + jax.nn.soft_sign(sums) / 3

    def predict(x: Columns) -> Any:
        return (
            scores.best(by_class(x), classes) if breaks_ties else scores.most_voted(margins(x) > 0, classes)
        )

    breaks_ties, decision = (
        estimator.break_ties,
        by_class if estimator.decision_function_shape == "ovr" else margins,
    )
    return Methods({"predict": predict, "decision_function": decision, "predict_proba": searches})


@rule("CalibratedClassifierCV")
def calibrated(estimator: Any) -> Methods:
    if estimator.method != "sigmoid":
        raise unsupported(estimator, 'only method="sigmoid" is supported')
    members, compares, classes = [], False, np.array(estimator.classes_)
    for member in estimator.calibrated_classifiers_:
        if not hasattr(inner := member.estimator, "decision_function") or len(inner.classes_) != len(classes):
            raise unsupported(estimator, "its classifier has no decision_function for all the classes")
        compares |= (methods := read(inner)).compares
        slopes, offsets = -np.array([(x.a_, x.b_) for x in member.calibrators], float).T
        members.append((method(inner, methods, "decision_function"), slopes, offsets))

    def shares(x: Columns) -> Any:
        raw = (
            score(x).reshape(*x.source.shape[:-1], -1) * slopes + offsets
            for score, slopes, offsets in members
        )
        return sum(map(_one_against_rest, raw)) / len(members)

    return classifier(classes, shares, lambda found: found, compares)


@rule("KMeans MiniBatchKMeans")
def k_means(estimator: Any) -> Methods:
    centres = floats(estimator.cluster_centers_)
    middle = centres.mean(0)
    closeness = _affine(centres - middle, -((centres - middle) ** 2).sum(1) / 2)  # |x|^2 is the same for all
    return Methods(
        {
            "predict": lambda x: scores.best(closeness(x.then(np.add, -middle)), np.arange(len(centres))),
            "transform": lambda x: Columns.of(jnp.sqrt(scores.squared_distances(x.array, centres))),
        }
    )


@rule("GaussianNB")
def gaussian_bayes(estimator: Any) -> Methods:
    means, weights = floats(estimator.theta_), (2 * floats(estimator.var_)) ** -0.5
    offsets = np.log(estimator.class_prior_) - np.log(2 * np.pi * estimator.var_).sum(1) / 2
    return classifier(
        estimator.classes_, lambda x: offsets - scores.squared_distances(x.array, means, weights)
    )


@rule("MultinomialNB")
def multinomial_bayes(estimator: Any) -> Methods:
    return classifier(estimator.classes_, _affine(estimator.feature_log_prob_, estimator.class_log_prior_))


@rule("ComplementNB")
def complement_bayes(estimator: Any) -> Methods:
    return classifier(estimator.classes_, _affine(estimator.feature_log_prob_, 0))


@rule("BernoulliNB")
def bernoulli_bayes(estimator: Any) -> Methods:
    present, threshold = estimator.feature_log_prob_, estimator.binarize
    absent = np.log1p(-np.exp(present))
    raw = _affine(present - absent, estimator.class_log_prior_ + absent.sum(1))
    if threshold is None:
        return classifier(estimator.classes_, raw)
    return classifier(estimator.classes_, lambda x: raw(Columns.of(x.above(threshold))), compares=True)
