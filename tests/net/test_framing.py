import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppomux.net.address import Address, parse_addresses
from ppomux.net.errors import PpomuxError, ProtocolError
from ppomux.net.framing import Deframer, frame


def feed_in_pieces(data, cuts):
    deframer, edges = Deframer(64), [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [payload for n in range(len(edges) - 1) for payload in deframer.feed(data[edges[n] : edges[n + 1]])]


@given(st.lists(st.binary(max_size=64)), st.lists(st.integers(0)))
def test_any_split_gives_the_same_payloads(payloads, cuts):
    data = b"".join(map(frame, payloads))
    assert feed_in_pieces(data, cuts) == feed_in_pieces(data, range(len(data))) == payloads


@given(st.lists(st.sampled_from([0, 0, 0, 0, 0, 1, 3, 255])).map(bytes), st.lists(st.integers(0)))
def test_garbage_has_one_outcome_however_it_is_split(data, cuts):
    def outcome(cuts):
        with contextlib.suppress(ProtocolError):
            return feed_in_pieces(data, cuts)

    assert outcome(cuts) == outcome([])


@pytest.mark.parametrize("data", [frame(bytes(65)), frame(bytes(65))[:4]])
def test_an_oversized_frame_is_refused_from_its_header(data):
    with pytest.raises(ProtocolError, match="65 bytes"):
        Deframer(64).feed(data)


def test_address_lists():
    expected = [Address("a", 3100), Address("a", 3101), Address("b-2.lan", 7), Address("::1", 9)]
    assert parse_addresses("a:3100-3101, b-2.lan:7,[::1]:9,") == expected


@pytest.mark.parametrize("text", ["", "host", "3100", "a:0", "a:70000", "a:9-3", "a:x", "a:1,,b:2", "http://a:1"])
def test_bad_addresses(text):
    with pytest.raises(PpomuxError, match="bad address"):
        parse_addresses(text)
