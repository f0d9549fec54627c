"""`from_sklearn` against the estimators themselves, on rows that they were not fitted on."""

import functools
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import (
    calibration,
    cluster,
    compose,
    datasets,
    decomposition,
    discriminant_analysis,
    feature_selection,
    impute,
    linear_model,
    model_selection,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline, make_union

import fhejax as fhe
from tests.support import cases, run_encrypted, worst

pytestmark = pytest.mark.usefixtures("standard_promotion")

WINE = datasets.load_wine(as_frame=True)
ROWS = WINE.data.iloc[:, [0, 1, 4, 6, 12]].assign(cellar=np.arange(178) % 3 * 2)
TRAIN, HELD = ROWS[::2], ROWS[1::2]
TARGETS = {
    "two": np.where(WINE.target == 1, 7, 3),
    "three": np.array([1, 2, 5])[WINE.target],
    "real": WINE.data["hue"].to_numpy(),
    "reals": WINE.data[["hue", "ash"]].to_numpy(),
    "labels": np.column_stack([WINE.target == 1, WINE.data["hue"] > 1]).astype(int),
}
METHODS = "predict", "predict_proba", "decision_function", "transform"


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


def network(kind, activation):
    return scaled(
        kind(
            hidden_layer_sizes=(6, 4),
            activation=activation,
            solver="lbfgs",
            alpha=1,
            max_iter=20,
            random_state=0,
        )
    )


def columns():
    return compose.ColumnTransformer(
        [
            ("logs", preprocessing.FunctionTransformer(np.log1p), ["proline", "alcohol"]),
            ("scaled", make_pipeline(impute.SimpleImputer(), preprocessing.RobustScaler()), [2]),
            ("kinds", preprocessing.OneHotEncoder(drop="first", sparse_output=False), ["cellar"]),
            ("unused", "drop", ["malic_acid"]),
        ],
        remainder="passthrough",
        transformer_weights={"scaled": 0.5},
    )


MODELS = {
    "linear": (linear_model.LinearRegression(), "reals"),
    "ridge": (scaled(linear_model.Ridge()), "real"),
    "sgd": (scaled(linear_model.SGDRegressor(random_state=0)), "real"),
    "poisson": (scaled(linear_model.PoissonRegressor()), "real"),
    "tweedie": (scaled(linear_model.TweedieRegressor()), "real"),
    "logistic": (scaled(linear_model.LogisticRegression()), "two"),
    "multinomial": (make_pipeline(preprocessing.MinMaxScaler(), linear_model.LogisticRegression()), "three"),
    "one against rest": (scaled(linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0)), "three"),
    "ridge classifier": (make_pipeline(preprocessing.MaxAbsScaler(), linear_model.RidgeClassifier()), "two"),
    "columns": (make_pipeline(columns(), linear_model.LogisticRegression(max_iter=500)), "three"),
    "union": (scaled(make_union(decomposition.PCA(2), feature_selection.SelectKBest(k=2))), "two"),
    "pca": (decomposition.PCA(3, whiten=True), "two"),
    "svd": (scaled(decomposition.TruncatedSVD(2), "passthrough"), "two"),
    "polynomial": (scaled(preprocessing.PolynomialFeatures(3), linear_model.Ridge(10)), "real"),
    "clipped": (preprocessing.MinMaxScaler((-1, 1), clip=True), "two"),
    "unit": (scaled(preprocessing.Normalizer()), "two"),
    "binarized": (scaled(preprocessing.Binarizer(threshold=0.3)), "two"),
    "search": (model_selection.GridSearchCV(scaled(linear_model.Ridge()), {"ridge__alpha": [1, 9]}), "real"),
    "relu network": (network(neural_network.MLPClassifier, "relu"), "three"),
    "labels network": (network(neural_network.MLPClassifier, "logistic"), "labels"),
    "tanh network": (network(neural_network.MLPRegressor, "tanh"), "real"),
    "linear svc": (scaled(svm.LinearSVC()), "three"),
    "linear kernel": (scaled(svm.SVC(kernel="linear")), "three"),
    "rbf": (scaled(svm.SVC()), "two"),
    "rbf pairs": (scaled(svm.SVC(decision_function_shape="ovo")), "three"),
    "poly": (scaled(svm.NuSVC(kernel="poly", coef0=1, break_ties=True)), "three"),
    "svr": (scaled(svm.SVR(kernel="sigmoid", gamma=0.05)), "real"),
    "calibrated": (scaled(calibration.CalibratedClassifierCV(svm.SVC(), cv=2)), "two"),
    "calibrated three": (scaled(calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2)), "three"),
    "k-means": (scaled(cluster.KMeans(3, n_init=1, random_state=0)), "two"),
    "gaussian": (naive_bayes.GaussianNB(), "three"),
    "counts": (naive_bayes.MultinomialNB(), "two"),
    "complement": (make_pipeline(preprocessing.MinMaxScaler(), naive_bayes.ComplementNB()), "three"),
    "bernoulli": (scaled(naive_bayes.BernoulliNB()), "three"),
}


@functools.cache
def fitted(model, target):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(TRAIN, TARGETS[target][::2])


@pytest.mark.parametrize("name", MODELS)
def test_every_method_gives_what_the_library_gives(name):
    model = fitted(*MODELS[name])
    methods = [method for method in METHODS if hasattr(model, method)]
    functions = [fhe.from_sklearn(model, method) for method in methods]
    with jax.enable_x64(True):
        got = jax.jit(lambda x: [f(x) for f in functions])(HELD.to_numpy())
    assert worst(got, [getattr(model, method)(HELD) for method in methods]) < 1e-9


COMPILED = "logistic", "polynomial", "tanh network", "rbf", "k-means", "gaussian"


@pytest.mark.parametrize("case", cases({name: MODELS[name] for name in COMPILED}, "logistic"))
def test_it_compiles_for_one_row_and_meets_its_tolerance(case):
    model = fitted(*case)
    method = next(
        x for x in ("predict_proba", "decision_function", "transform", "predict") if hasattr(model, x)
    )
    f = fhe.from_sklearn(model, method)
    program = fhe.jit(f, atol=1e-2).compile(f.spec(TRAIN), calibrate=ROWS)
    assert program.interface.inputs[0].labels == tuple(ROWS.columns)
    assert worst(program.simulate(HELD[::12]), getattr(model, method)(HELD[::12])) < 1e-2


@pytest.mark.filterwarnings("ignore:.*insecure")
def test_a_row_is_matched_by_name_under_encryption():
    model = fitted(*MODELS["ridge"])
    f, params = fhe.from_sklearn(model), fhe.Parameters(slots=64, scale_bits=40, depth=3, insecure=True)
    program = fhe.jit(f, params=params).compile(fhe.Encrypted((6,), range=(0, 2000)))
    row = HELD.iloc[3][::-1]
    assert abs(run_encrypted(program, row) - model.predict(HELD)[3]) < 1e-4
    assert abs(f(row) - model.predict(HELD)[3]) < 1e-5


def test_a_spec_in_another_order_is_refused():
    f, turned = fhe.from_sklearn(fitted(*MODELS["ridge"])), TRAIN.iloc[:, ::-1]
    assert f.spec(turned) == f.spec(TRAIN)
    with pytest.raises(fhe.Error, match=r"has 'cellar'.* was fitted with 'alcohol'"):
        fhe.jit(f).compile(fhe.Encrypted((6,), range=(turned.min(), turned.max())))


def test_classes_that_are_text_come_as_their_positions():
    model = discriminant_analysis.LinearDiscriminantAnalysis().fit(TRAIN, WINE.target_names[WINE.target][::2])
    assert list(model.classes_[np.asarray(fhe.from_sklearn(model)(HELD), int)]) == list(model.predict(HELD))


def test_fitting_again_does_not_change_the_function():
    model = linear_model.SGDRegressor(random_state=0).fit(np.eye(2), [1, 2])
    f, before = fhe.from_sklearn(model), model.predict(np.eye(2))
    model.partial_fit(np.eye(2), [500, 500])
    assert worst(np.asarray(f(np.eye(2))), before) < 1e-6


class Doubled(linear_model.Ridge):
    def predict(self, X):
        return 2 * super().predict(X)


TEXT = pd.DataFrame({"city": ["a", "b"]})
MISTAKES = {
    "not fitted": lambda: fhe.from_sklearn(svm.SVC()),
    "does not know sklearn.KNeighborsRegressor": lambda: fhe.from_sklearn(neighbors.KNeighborsRegressor()),
    "does not know .*Doubled": lambda: fhe.from_sklearn(Doubled().fit(TRAIN, TRAIN)),
    "never unpickled": lambda: fhe.from_sklearn("model.pkl"),
    r"no 'predict_proba'.*\['predict'\]": lambda: fhe.from_sklearn(fitted(*MODELS["ridge"]), "predict_proba"),
    "a category is none": lambda: fhe.from_sklearn(preprocessing.OneHotEncoder().fit(TEXT)),
    "takes 6 features": lambda: fhe.from_sklearn(fitted(*MODELS["ridge"]))(np.ones(5)),
    "NaN": lambda: fhe.from_sklearn(fitted(*MODELS["columns"]))(np.full(6, np.nan)),
    "no entry named 'proline'": lambda: fhe.from_sklearn(fitted(*MODELS["ridge"])).spec(
        TRAIN.drop(columns="proline")
    ),
    "two or more rows": lambda: fhe.from_sklearn(fitted(*MODELS["ridge"])).spec(TRAIN[:1]),
    "fhe.from_sklearn": lambda: fhe.jit(fitted(*MODELS["ridge"]).predict).compile(fhe.Encrypted(6)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(fhe.Error, match=message):
        MISTAKES[message]()


def test_two_classes_of_a_multinomial_model_have_opposite_scores():
    """As before scikit-learn 1.8, which has dropped the option."""
    x, y = datasets.make_classification(50, 4, random_state=0)
    model = linear_model.LogisticRegression().fit(x, y)
    model.multi_class, weights = "multinomial", np.exp(np.outer(model.decision_function(x), [-1, 1]))
    assert worst(fhe.from_sklearn(model, "predict_proba")(x), weights / weights.sum(1, keepdims=True)) < 1e-6
