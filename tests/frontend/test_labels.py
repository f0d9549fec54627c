"""Named data is matched to a spec's labels, or refused."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fhejax as fhe
from fhejax.errors import InputError, MismatchError, RangeError
from tests.runtime.objects import FIXTURES, reload
from tests.support import worst

PARAMS = fhe.Parameters(slots=16, depth=2, insecure=True)
NAMES = ("income", "debt", "age")
TABLE = pd.DataFrame([[5.0, 0.5, 3.0], [0.0, 6.0, 9.0], [7.0, 0.0, 0.0]], columns=NAMES)
ROW, WANTED = TABLE.iloc[0], 4.5 + 0.3
SPEC = fhe.Encrypted(3, range=(TABLE.min(), TABLE.max()))


def balance(x):
    return x[0] - x[1] + 0.1 * x[2]


@pytest.fixture(scope="module")
def program():
    return fhe.jit(balance, params=PARAMS).compile(SPEC)


SPELLINGS = {
    "reversed": ROW[::-1],
    "with other entries": pd.concat([pd.Series({"name": "text"}), ROW[::-1]]),
    "in other letters": ROW[::-1].rename(lambda name: f" {name.upper()}"),
    "a dict": ROW[::-1].to_dict(),
    "a record": TABLE.iloc[:, ::-1].to_records(index=False)[0],
    "an array": ROW.to_numpy(),
    "a Series with no names": pd.Series(ROW.to_numpy()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_row_is_matched_by_name(program, name):
    io = reload(fhe.dumps(program.interface))
    assert io.inputs[0].labels == NAMES and io.outputs.labels is None
    client = fhe.Client(PARAMS)
    y = program(client.encrypt(SPELLINGS[name], io.inputs[0]), keys=client.evaluation_keys(io.keys))
    assert abs(client.decrypt(y) - WANTED) < 1e-6
    assert abs(program.simulate(SPELLINGS[name]) - WANTED) < 1e-6


def test_so_are_the_columns_of_a_batch(program):
    shuffled = TABLE[["age", "income", "debt"]].assign(note="text")
    for batch in (
        shuffled,
        shuffled.to_dict("list"),
        shuffled.to_dict("records"),
        [r for _, r in shuffled.iterrows()],
    ):
        assert worst(program.simulate(batch), balance(TABLE.to_numpy().T)) < 1e-6


@pytest.mark.parametrize(("library", "maker"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_and_those_of_other_libraries_tables(program, library, maker):
    table = getattr(pytest.importorskip(library), maker)
    shuffled = TABLE[["age", "income", "debt"]]
    rows = table(shuffled.assign(note="text").to_dict("list"))
    assert worst(program.simulate(rows), balance(TABLE.to_numpy().T)) < 1e-6
    traced = fhe.jit(balance).trace(fhe.Encrypted(3), calibrate=table(shuffled.to_dict("list")))
    assert traced.inputs[0].labels == ("age", "income", "debt")


def test_a_value_out_of_range_is_told_its_own_range_and_name(program):
    with pytest.raises(RangeError, match=r"\(1, 1\) is 8.0, outside the declared range \(0, 6\) of 'debt'"):
        program.simulate([[1, 1, 1], [1, 8, 1]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW.rename({"debt": "loan"}), "no entry named 'debt'. They have 'income', 'loan', 'age'"),
        (ROW.set_axis([2, 1, 0]), "no entry named 'income', 'debt', 'age'"),
        (pd.concat([ROW, ROW[:1]]), "'income' stands for more than one entry"),
        (pd.Series([1, 2, 3, 4], ["Income", "INCOME", "debt", "age"]), "'income' stands for more than one"),
        ({"income": [1, 2], "debt": [1], "age": [1, 2]}, "differ in length"),
        ({"income": "1", "debt": 1, "age": 1}, "not text"),
    ],
)
def test_other_names_are_refused(program, row, message):
    with pytest.raises(InputError, match=message):
        fhe.Client(PARAMS).encrypt(row, program.interface.inputs[0])


def test_bounds_are_matched_too():
    assert fhe.Encrypted(3, range=(TABLE.min(), TABLE.max()[::-1])) == SPEC
    assert fhe.Encrypted(3, range=(TABLE.min()[::-1], TABLE.max().to_dict()), labels=TABLE.columns) == SPEC
    assert fhe.Encrypted((5, 3), range=(0, TABLE.max())).labels == NAMES
    assert fhe.Encrypted(3, range=(0, TABLE.max()[:1])).labels is None
    years = pd.Series([1, 5], [2020, 2021])
    spec = fhe.Encrypted(2, range=(0, years))
    assert worst(fhe.jit(lambda x: x, params=PARAMS).compile(spec).simulate(years[::-1]), years.values) < 1e-9
    for labels in ("abc", ["a", "b"], {"a", "b", "c"}, 3):
        with pytest.raises(InputError, match="a name for each entry"):
            fhe.Encrypted(3, labels=labels)


def test_a_value_in_another_order_is_refused_by_the_program(program):
    client, wide = fhe.Client(PARAMS), pd.Series(1.0, NAMES[::-1])
    x = client.encrypt(wide, range=(0 * wide, wide))
    with pytest.raises(MismatchError, match="differs in its labels"):
        program(x, keys=client.evaluation_keys(program.interface.keys))
    with pytest.raises(MismatchError, match="cannot fit the interface"):
        fhe.jit(balance).compile(fhe.Encrypted(3, range=(0 * wide, 9 * wide)), interface=program.interface)


def test_a_private_value_gives_no_labels():
    assert b"income" not in fhe.dumps(fhe.Client(PARAMS).encrypt(ROW, range=(0, 9)))


@pytest.mark.parametrize("samples", [TABLE, [ROW, TABLE.iloc[1][::-1]]], ids=["table", "rows"])
def test_samples_give_labels(samples):
    program = fhe.jit(balance, params=PARAMS).compile(fhe.Encrypted(3), calibrate=samples)
    assert program.interface.inputs[0].labels == NAMES
    assert abs(program.simulate(ROW[::-1]) - WANTED) < 1e-6


def test_the_dates_of_a_sample_are_no_labels():
    prices = pd.Series(np.arange(6.0), pd.date_range("2020-01-01", periods=6))
    program = fhe.jit(balance, params=PARAMS).compile(fhe.Encrypted(3), calibrate=[prices[3:]])
    assert program.interface.inputs[0].labels is None


def test_a_clear_argument_is_matched_by_name():
    weights = fhe.Public(3, range=(0, TABLE.max()))
    program = fhe.jit(jnp.dot, params=PARAMS).compile(SPEC, weights)
    client, io = fhe.Client(PARAMS), program.interface
    x, keys = client.encrypt(ROW, io.inputs[0]), client.evaluation_keys(io.keys)
    for given in (ROW[::-1], ROW[::-1].to_dict()):
        assert abs(program.simulate(ROW, given) - ROW @ ROW) < 1e-5
        assert abs(client.decrypt(program(x, given, keys=keys)) - ROW @ ROW) < 1e-5


def test_a_stored_interface_keeps_its_labels():
    io = fhe.load(FIXTURES / "labels2" / "interface.fhe", allow_insecure=True)
    assert io.inputs[0].replace(params=None, level=None, layout=None) == SPEC
    assert b'"version":"2"' in fhe.dumps(io)
