"""The rows of the set `forest`: 100 trees of depth 6 on three of scikit-learn's data sets, exactly."""

import dataclasses
import functools
import time

import numpy as np

from fhejax import importers
from fhejax._extras import needing
from fhejax.bench.programs import planned
from fhejax.bench.workloads import Workload
from fhejax.frontend.jit import jit


@dataclasses.dataclass(frozen=True)
class RandomForest:
    """It is fitted on 70% of the data, and runs on one of the other rows, or on a packed `batch` of them."""

    data: str
    batch: tuple[int, ...]

    def workload(self) -> Workload:
        """The compiled program, with keys and inputs. Without a GPU it is simulated."""
        with needing("sklearn"):
            from sklearn import datasets, ensemble, model_selection

        rows, target = getattr(datasets, f"load_{self.data}")(return_X_y=True)
        rows, held_out, target, _ = model_selection.train_test_split(
            rows, target, test_size=0.3, random_state=0
        )
        model = ensemble.RandomForestClassifier(100, max_depth=6, random_state=0).fit(rows, target)
        f, values = (
            importers.from_sklearn(model, "predict_proba"),
            np.resize(held_out, (*self.batch, rows.shape[1])),
        )
        start = time.perf_counter()
        program = jit(f, atol=1e-3).compile(f.spec(rows).replace(shape=values.shape))
        expected = model.predict_proba(np.atleast_2d(values)).reshape(*self.batch, -1)
        return planned(program, time.perf_counter() - start, [values], expected)


FORESTS = {
    f"forest/{data}{suffix}": functools.partial(RandomForest, data, batch)
    for suffix, batch in {"": (), "_1000": (1000,)}.items()
    for data in ("breast_cancer", "wine", "digits")
}
