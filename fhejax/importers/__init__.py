"""Fitted models from other libraries as plain JAX functions. Each library is only imported on use."""

from collections.abc import Sequence
from typing import Any

from fhejax._extras import needing
from fhejax.importers.functions import Imported

__all__ = ["from_onnx", "from_sklearn", "from_torch"]


def from_onnx(
    model: Any, *, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Imported:
    """An ONNX model as a JAX function of its inputs, in order. It gives the one output, or a tuple of them.

    `model` is a path, bytes or an `onnx.ModelProto`. `inputs` and `outputs` may name any of its tensors, and then
    only the part between them runs. `f.spec(samples)` describes the arguments from public samples.
    """
    with needing("onnx"):
        from fhejax.importers.onnx.models import convert

    return convert(model, inputs, outputs)


def from_sklearn(estimator: Any, method: str | None = None) -> Imported:
    """A method of a fitted scikit-learn, XGBoost or LightGBM model as a JAX function of one row, or of several.

    `method` is "predict", "predict_proba", "decision_function" or "transform"; by default the first, or for a
    transformer the last. `f.spec(samples)` describes a row from public samples, so that trees are exact.
    """
    with needing("sklearn"):
        from fhejax.importers.sklearn.estimators import convert

    return convert(estimator, method)


def from_torch(module: Any, *example_arguments: Any) -> Imported:
    """A `torch.nn.Module` in eval mode as a JAX function of arrays that are shaped like the examples.

    An argument may leave out a leading axis of size 1. `f.spec(samples)` describes them from public samples.
    """
    with needing("torch"):
        import onnxscript  # noqa: F401 (the export needs it)

        from fhejax.importers.pytorch import convert

    return convert(module, example_arguments)
