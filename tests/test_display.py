"""What a notebook shows: the facts that matter, with users' text escaped and no secret."""

from html.parser import HTMLParser

import jax
import numpy as np
import pytest

import fhejax as fhe
from tests.support import TINY, UNIT, client

MARKUP = "<img src=x>&"


class Shown(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data + "|"


@pytest.fixture(scope="module")
def values():
    owner = client(TINY, 0)
    x, tree = owner.encrypt_slots([0.123456]), {"w": np.ones((2, 3)), "b": np.ones(3)}
    return {
        "shape|(3,), real|batch|(2,)|range|-1 to 1|level|●●● 3 of 3": owner.encrypt(
            np.full((2, 3), 0.123456), range=UNIT, batch_dims=1
        ),
        "2 arrays of 9 numbers": owner.encrypt(tree, fhe.Encrypted.tree(tree)),
        "●○○ 1 of 3: 1 product can": fhe.ckks.drop_to_level(x, 1),
        "3: relinearize": fhe.ckks.multiply(x, x),
        "scale|2^40|data|uint64[4, 128] in ntt form, 4 KiB": fhe.ckks.encode([0.123456], TINY),
        "rotation keys|2, by -1, 2|other keys|relinearize": owner.evaluation_keys(
            rotations=[2, -1], relinearize=True
        ),
        f"to key|{client(TINY, 1).key_id}": owner.switching_key(client(TINY, 1)),
        "it can only encrypt": owner.public_key,
        "never shown": owner,
        "base 50, levels 3 x 40": TINY,
    }


def test_each_value_shows_its_facts_and_warns_of_insecure_parameters(values):
    for fact, value in values.items():
        text = Shown(value).text
        assert text.startswith(type(value).__name__) and fact in text and "INSECURE" in text
    text = Shown(fhe.preset("slots32768_scale40_boot")).text
    assert "128 bits" in text and "13 products in a row between bootstraps" in text


def test_no_display_reads_a_secret_or_a_value(values):
    seed = client(TINY, 0)._key.seed
    for value in values.values():
        shown = value._repr_html_() + repr(value)
        assert seed.hex()[:16] not in shown and repr(seed)[2:12] not in shown and "123456" not in shown


def test_text_from_users_is_escaped(values):
    function = fhe.jit(lambda x, label: x + x, params=TINY, static_argnames="label")
    io = function.compile(fhe.Encrypted(3), label=MARKUP).interface
    ciphertext = values["3: relinearize"].replace(key_id=MARKUP)
    for value in (fhe.Interface(io.params, (MARKUP,), io.inputs, io.outputs, io.keys), ciphertext):
        shown = Shown(value)
        assert MARKUP in shown.text and shown.tags <= {"div", "b", "table", "tr", "td", "br"}


def test_a_value_whose_arrays_are_gone_falls_back_to_its_repr(values):
    for value in values.values():
        if isinstance(value, fhe.EncryptedArray | fhe.ckks.Ciphertext):
            assert jax.tree.map(np.shape, value)._repr_html_() is None
