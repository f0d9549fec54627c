"""What goes wrong between the parties is an error that names one, and what a party must refuse, it does."""

import concurrent.futures
import copy
import dataclasses
import os
import pickle
import sqlite3
import sys

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax import ckks, multiparty
from fhejax.errors import FormatError, InputError, MismatchError, RefusedError
from fhejax.multiparty.messages import message
from tests.multiparty.helpers import (
    PARAMS,
    SPEC,
    X,
    compiled,
    model,
    new_group,
    program,
    reload,
    shared_group,
)
from tests.support import worst

pytest.importorskip("cryptography")


def flipped(x):
    data = x.arrays[0].copy()
    data.flat[5] ^= 1
    return dataclasses.replace(x, arrays=(data, *x.arrays[1:]))


def resigned(x, arrays):
    return message(x.sender, x.step, x.key_id, x.topic, arrays, quorum=x.quorum)


def plus_one(y):
    return y.replace(ciphertext=ckks.add(y.ciphertext, 1.0))


# Each gives what stands in for the share of party 2.
FAULTY_SHARES = {
    "missing": (lambda g, y, x: [], "share of party 2 is missing.*rerandomize"),
    "repeated": (lambda g, y, x: [x, x], "share of party 2 is here twice"),
    "late": (lambda g, y, x: g.shares(g.result(), (0, 2))[1:], "share of party 2 answers another result"),
    "foreign": (
        lambda g, y, x: shared_group(5, 3).shares(shared_group(5, 3).result(), (0, 1, 2))[2:],
        "share of party 2 is foreign",
    ),
    "damaged": (lambda g, y, x: [flipped(x)], "share of party 2 is damaged"),
    "cut short": (lambda g, y, x: [resigned(x, [x.arrays[0][:, :1]])], "share of party 2 is damaged"),
    "relabelled": (lambda g, y, x: [dataclasses.replace(x, quorum=(0, 1))], "share of party 2 is damaged"),
    "another step": (
        lambda g, y, x: [g.parties[2].introduce()],
        "introduction of party 2 is from another step",
    ),
    "another quorum": (
        lambda g, y, x: [g.parties[1].decryption_share(y, (1, 2))],
        r"quorum: '\(0, 2\)' from party 0; '\(1, 2\)' from party 1",
    ),
    "bytes": (lambda g, y, x: [fhe.dumps(x)], "fhe.loads"),
}


@pytest.mark.parametrize("fault", FAULTY_SHARES)
def test_a_faulty_share_names_its_party(fault):
    (replace, said), g = FAULTY_SHARES[fault], shared_group()
    first, second = g.shares(y := g.result(), (0, 2))
    with pytest.raises(fhe.Error, match=f"(?s){said}"):
        multiparty.combine(y, [first, *replace(g, y, second)])
    assert worst(multiparty.combine(y, [first, second]), model(X)) < 1e-4


def test_shares_of_y_do_not_open_y_plus_one():
    g = shared_group()
    with pytest.raises(MismatchError, match="party 0 answers another result"):
        multiparty.combine(plus_one(y := g.result()), g.shares(y))
    with pytest.raises(fhe.Error, match="no shares"):
        multiparty.combine(y, [])


def test_a_refresh_needs_the_result_with_its_range():
    g = shared_group()
    y = g.result()
    shares = [party.refresh_share(y, (0, 1)) for party in g.parties[:2]]
    with pytest.raises(InputError, match="lost its range"):
        multiparty.combine(y + 0, shares)


def test_a_message_needs_a_tuple_for_its_quorum():
    with pytest.raises(FormatError, match="wrong kind"):
        multiparty.Message(0, "dealing", "", "", (), quorum=None)


def test_bytes_that_are_damaged_in_transit_name_their_party():
    g = shared_group()
    data = fhe.dumps(g.shares(g.result(), (0, 2))[1])
    for broken in (data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], data[:-100]):
        with pytest.raises(FormatError, match=r"party 2.*(altered|truncated)"):
            fhe.loads(broken)


@pytest.mark.parametrize(
    ("quorum", "said"),
    [
        ([0], "only party 0 is too few"),
        ([0, 0], "party 0 twice"),
        ([1, 2], "party 0 is not in"),
        *((x, "from 0 to 2") for x in (None, [0, 3], [0, -1], [0, 1.0], "01", np.array(1))),
    ],
)
def test_a_bad_quorum_costs_nothing(quorum, said):
    g = shared_group()
    before = g.parties[0].remaining
    with pytest.raises(fhe.Error, match=said):
        g.parties[0].decryption_share(g.result(), quorum)
    assert g.parties[0].remaining == before


def test_a_retry_is_the_same_and_a_related_request_is_refused_also_after_a_restart(tmp_path):
    g = new_group(queries=3, folder=tmp_path)
    first, receiver = fhe.dumps(g.parties[0].decryption_share(y := g.result(), [0, 1])), fhe.Client(PARAMS)
    restarted = multiparty.Party(reload(g.group), 0, [reload(program())], path=tmp_path / "0.party")
    for party in (g.parties[0], restarted):
        assert fhe.dumps(party.decryption_share(reload(y), np.array([1, 0]))) == first
        for related in (
            lambda p: p.decryption_share(y, [0, 2]),
            lambda p: p.decryption_share(plus_one(y), [0, 1]),
            lambda p: p.decryption_share([g.result(), y], [0, 1]),
            lambda p: p.refresh_share(y, [0, 1]),
            lambda p: p.reencryption_share(y, receiver.public_key, [0, 1]),
        ):
            with pytest.raises(RefusedError, match=r"(?s)party 0 has answered.*quorum \[0, 1\].*rerandomize"):
                related(party)
        assert party.remaining == 2
    again = multiparty.rerandomize(y, g.public_key)  # party 1 has dropped out
    shares = [party.decryption_share(again, [0, 2]) for party in (restarted, g.parties[2])]
    assert worst(multiparty.combine(again, shares), model(X)) <= program().estimated_error
    with pytest.raises(RefusedError, match=r"party 0 has made 2 of the group's queries=3.*takes 2 more"):
        g.parties[0].decryption_share(g.result(np.stack([X, X]), batch_dims=1), [0, 1])
    g.parties[0].decryption_share(g.result(), [0, 1])
    with pytest.raises(RefusedError, match="has made 3"):
        restarted.decryption_share(g.result(), [0, 1])
    assert fhe.dumps(restarted.decryption_share(y, [0, 1])) == first


def test_a_retry_keeps_its_flooding_when_the_approved_programs_change(tmp_path):
    g = new_group(folder=tmp_path)
    first = g.parties[0].decryption_share(y := g.result(), [0, 1])
    twice = compiled(lambda x: [model(x)] * 2, SPEC, spare_levels=2)
    restarted = multiparty.Party(g.group, 0, [program(), twice], path=tmp_path / "0.party")
    before, after = (party._approvals.terms(y.spec, 2).deviation for party in (g.parties[0], restarted))
    assert after > 1.2 * before
    assert fhe.dumps(restarted.decryption_share(y, [0, 1])) == fhe.dumps(first)


def test_a_retry_never_floods_by_a_damaged_record(tmp_path):
    g, path = new_group(folder=tmp_path), tmp_path / "0.party"
    share = g.parties[0].decryption_share(y := g.result(), [0, 1])
    data, written = path.read_bytes(), repr(share.arrays[-1].item()).encode()
    assert written in data
    path.write_bytes(data.replace(written, b"1.".ljust(len(written), b"0")))
    with pytest.raises(FormatError, match="checksum"):
        multiparty.Party(g.group, 0, [program()], path=path).decryption_share(y, [0, 1])


def test_the_request_is_on_the_disk_before_any_share_exists(tmp_path, monkeypatch):
    g = new_group(folder=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(multiparty.secret.ThresholdShare, "decryption", lambda *_: 1 / 0)
        g.parties[0].decryption_share(y := g.result(), [0, 1])
    with pytest.raises(RefusedError):
        multiparty.Party(g.group, 0, [program()], path=tmp_path / "0.party").decryption_share(y, [0, 2])


def test_of_two_quorums_that_race_one_is_answered(tmp_path):
    g = new_group(folder=tmp_path)
    twin = multiparty.Party(g.group, 0, [program()], path=tmp_path / "0.party")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for y in [g.result() for _ in range(5)]:
            both = [pool.submit(x.decryption_share, y, [0, k]) for k, x in ((1, g.parties[0]), (2, twin))]
            assert {type(x.exception()) for x in both} == {type(None), RefusedError}


def test_a_party_releases_only_what_an_approved_program_returns():
    g = shared_group()
    party, y = g.parties[0], g.result()
    upload = g.public_key.encrypt(X, program().interface.inputs[0])
    for other in (upload, y + 1, y.replace(spec=y.spec.replace(range=(-9, 9)))):
        with pytest.raises(RefusedError, match="party 0 has approved no program"):
            party.decryption_share(other, [0, 1])
    with pytest.raises(fhe.Error, match="Hand-written"):
        party.decryption_share(y.ciphertext, [0, 1])
    with pytest.raises(MismatchError, match="party 0 shares the key"):
        party.decryption_share(shared_group(5, 3).result(), [0, 1])
    for traced in (lambda z: party.decryption_share(z, [0, 1]), lambda _: party.decryption_share(y, [0, 1])):
        with pytest.raises(fhe.Error, match="traced"):
            jax.jit(traced)(y)


def test_an_upload_is_not_taken_for_an_average_that_lies_as_it_does():
    total = compiled(lambda a, b: a + b, SPEC, SPEC)
    g = new_group(programs=[total])
    with pytest.raises(RefusedError, match="approved no program"):
        g.shares(g.public_key.encrypt(X, total.interface.inputs[0]))


def understated(original):
    """The program, from a file that claims hardly any noise."""
    honest, claims = original.compilation, {"error": 1e-4, "errors": ((1e-30, 1e-4, 1.0),)}
    return reload(
        fhe.Program(honest.replace(workspace=claims, schedule=honest.schedule.replace(workspace=claims)))
    )


def test_the_flooding_does_not_go_by_what_a_file_or_a_result_claims():
    g, lying = shared_group(), understated(program())
    party, spec = multiparty.Party(g.group, 0, [lying]), lying.interface.outputs
    wanted = g.parties[0]._approvals.terms(program().interface.outputs, 2).deviation
    assert spec.noise == 1e-30 and party._approvals.terms(spec, 2).deviation == pytest.approx(
        wanted, rel=1e-6
    )
    with pytest.raises(RefusedError, match="approved no program"):
        g.shares((y := g.result()).replace(spec=y.spec.replace(noise=1e-30)))


def test_a_result_of_noisier_arguments_than_were_approved_is_refused():
    halve = compiled(lambda x: x / 2, SPEC.replace(params=PARAMS, level=2))
    square = compiled(lambda x: x * x, SPEC, spare_levels=2)
    chained = compiled(lambda x: x / 2, square.interface.outputs)
    g = new_group(programs=[halve, square])
    y = square(g.public_key.encrypt(X, square.interface.inputs[0]), keys=g.keys)
    with pytest.raises(RefusedError, match="the results that it was compiled for"):
        g.shares(halve(y))
    g = new_group(programs=[chained, square])
    z = chained(square(g.public_key.encrypt(X, square.interface.inputs[0]), keys=g.keys))
    assert worst(multiparty.combine(z, g.shares(z)), X * X / 2) <= chained.estimated_error


def test_the_noise_of_an_argument_is_bounded_from_the_program_that_gives_it():
    lying = understated(compiled(lambda x: 1000 * x, SPEC, spare_levels=1))
    chained = compiled(lambda x: x + 1, lying.interface.outputs)
    with pytest.raises(RefusedError, match="List the earlier program"):
        multiparty.Party(shared_group().group, 0, [chained])
    with pytest.raises(RefusedError, match="noisier than their specs say"):
        multiparty.Party(shared_group().group, 0, [chained, lying])


@pytest.mark.parametrize("plan", [{"parties": None}, {"queries": 1}])
def test_a_result_whose_error_does_not_allow_for_the_flooding_is_refused(plan):
    """The server has compiled the approved function with other options, and its noise rounds to the same figure."""
    g, other = shared_group(), compiled(model, SPEC, spare_levels=2, **plan)
    y = other(g.public_key.encrypt(X, other.interface.inputs[0]), keys=g.keys)
    y, before = y.replace(spec=y.spec.replace(noise=g.result().spec.noise)), g.parties[0].remaining
    with pytest.raises(RefusedError, match="same parties= and queries="):
        g.shares(y)
    assert g.parties[0].remaining == before


def test_a_quiet_result_is_not_spoilt_by_a_noisy_one_that_looks_like_it():
    alone = compiled(lambda x: x * x, SPEC, parties=3)
    among_many = compiled(lambda x: [x * x] * 64, SPEC, parties=3)
    g = new_group(programs=[alone, among_many])
    with pytest.raises(RefusedError, match="would spoil another"):
        g.shares(alone(g.public_key.encrypt(X, alone.interface.inputs[0]), keys=g.keys))


def test_a_refresh_needs_room_for_its_pad():
    shallow = compiled(model, SPEC)
    g = new_group(programs=[shallow])
    y = shallow(g.public_key.encrypt(X, shallow.interface.inputs[0]), keys=g.keys)
    with pytest.raises(fhe.errors.DepthError, match="spare_levels=2"):
        g.parties[0].refresh_share(y, [0, 1])
    assert worst(multiparty.combine(y, g.shares(y)), model(X)) < 1e-4


def test_faults_in_the_setup_name_their_party():
    group, needs = multiparty.Group(PARAMS, 3, 2), program().interface.keys
    parties = [multiparty.Party(group, i) for i in range(3)]
    a, b, c = introductions = reload([party.introduce() for party in parties])
    impostor = multiparty.Party(group, 2)

    def refused(said, call, *arguments):
        with pytest.raises(fhe.Error, match=said):
            call(*arguments)

    refused("has not finished its setup", parties[0].key_share, needs)
    refused("introduction of party 2 is missing", multiparty.public_key, group, [a, b])
    refused("party 2 is foreign", parties[0].deal, [a, b, shared_group().parties[2].introduce()])
    refused("party 2 is damaged", parties[0].deal, [a, b, flipped(c)])
    refused("party 2 in this list is not this party's", impostor.deal, introductions)
    dealt = reload([party.deal(introductions) for party in parties])
    refused(
        "dealt already, to another introduction of party 2", parties[0].deal, [a, b, impostor.introduce()]
    )
    refused("dealing of party 2 is missing", parties[0].join, [dealt[1][0]])
    refused(
        "cannot open the dealing of party 2, which is for party 1",
        parties[0].join,
        [dealt[1][0], dealt[2][1]],
    )
    refused("party 2 is damaged", parties[0].join, [dealt[1][0], flipped(dealt[2][0])])
    refused(
        "party 2 is foreign", parties[0].join, [dealt[1][0], impostor.deal([a, b, impostor.introduce()])[0]]
    )
    parties[0].join([dealt[1][0], parties[2].deal(introductions)[0]])  # sent again

    shares = reload([party.key_share(needs) for party in parties])
    assert fhe.dumps(parties[1].key_share(needs)) == fhe.dumps(shares[1])
    request = reload(multiparty.relinearization_request(group, needs, shares))
    second = [party.relinearization_share(needs, request) for party in parties]
    fewer = dataclasses.replace(needs, entries=needs.entries[:-1])
    make = multiparty.evaluation_keys
    refused("key share of party 1 is missing", make, group, needs, shares[::2], second)
    refused("party 2 was made for other keys", make, group, needs, [*shares[:2], parties[2].key_share(fewer)])
    refused("from party 2", make, group, needs, [*shares[:2], impostor.key_share(needs)], second)
    refused("relinearization share of party 2 is missing", make, group, needs, shares, second[:2])
    refused("request of the server is damaged", parties[0].relinearization_share, needs, flipped(request))
    assert make(group, needs, shares, second).contents == needs


def test_a_dealing_does_not_show_its_share():
    party = shared_group().parties[0]
    sent = fhe.dumps(party.deal([x.introduce() for x in shared_group().parties]))
    assert party._own.shamir_shares()[1][0, :2].tobytes() not in sent and party._own.pair_key(1) not in sent


def test_a_share_of_the_secret_is_never_copied_by_accident(tmp_path):
    party = shared_group().parties[0]
    for holder in (party, party._own, party._record, party._threshold_share((0, 1)), vars(party)):
        for attempt in (pickle.dumps, copy.deepcopy):
            with pytest.raises(fhe.Error, match="never pickled"):
                attempt(holder)
    with pytest.raises(fhe.Error, match="path="):
        fhe.save([party], tmp_path / "party.fhe", allow_secret=True)
    assert not list(tmp_path.iterdir()) and party._seed.hex() not in repr(party) + party._repr_html_()


def test_a_partys_file_is_private_and_serves_no_other(tmp_path):
    g, path = new_group(folder=tmp_path), tmp_path / "0.party"
    assert sys.platform == "win32" or os.stat(path).st_mode & 0o777 == 0o600
    for group, index in ((g.group, 1), (shared_group().group, 0)):
        with pytest.raises(MismatchError, match="belongs to party 0 of the group"):
            multiparty.Party(group, index, path=path)
    (notes := tmp_path / "notes.txt").write_text("not a party\n" * 99)
    (other := sqlite3.connect(tmp_path / "other.db")).execute("CREATE TABLE t (x)")
    other.close()
    for wrong in (notes, tmp_path / "other.db", tmp_path, tmp_path / "no" / "folder"):
        with pytest.raises(FormatError, match="path"):
            multiparty.Party(g.group, 0, path=wrong)
    assert notes.read_text() == "not a party\n" * 99

    data = bytearray(path.read_bytes())
    data[data.index(g.parties[0]._record.fact("share")[-40:-8])] ^= 1
    (tmp_path / "damaged").write_bytes(data)
    with pytest.raises(FormatError, match=r"party 0 cannot use its file.*checksum"):
        multiparty.Party(g.group, 0, [program()], path=tmp_path / "damaged").decryption_share(
            g.result(), [0, 1]
        )
    path.unlink()
    with pytest.raises(FormatError, match="party 0 cannot use its file"):
        g.parties[0].decryption_share(g.result(), [0, 1])
