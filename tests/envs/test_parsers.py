"""Whatever bytes arrive, a parser gives a sound value or our own error."""

import contextlib
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppomux.envs.remote import wire
from ppomux.envs.remote.driver import RemoteDriver
from ppomux.envs.robocup import codec
from ppomux.envs.robocup.servers.fast.commands import CommandParser
from ppomux.envs.spaces_json import space_from_json, space_to_json
from ppomux.net.errors import PpomuxError, ProtocolError
from tests.helpers import Wired
from tests.toys import Nested

PERCEPT = b"(time (now 1.0))" + codec.SENSOR_TEXT.replace("#", "-0.25").encode() + b"(See (B (pol 1 2 3)))"
ENCODE = codec.MotorEncoder(np.full(23, 40), np.ones(23))
(COMMAND,) = ENCODE(np.zeros((1, 23)))
WIRED = {seated: Wired([Nested() for _ in range(1 + 2 * seated)], seated) for seated in (False, True)}
RESETS = {seated: w.driver.reset_messages(w.link, w.ids, [(0, None)] * len(w.ids))[0] for seated, w in WIRED.items()}
OUTCOMES = {seated: max(wired.answers(RESETS[seated]), key=len) for seated, wired in WIRED.items()}


@st.composite
def damaged(draw, message):
    """A good message with a piece replaced, which gets much further into a parser than noise does."""
    start = draw(st.integers(0, len(message)))
    junk = st.binary(max_size=4) | st.sampled_from([b"nan", b"-", b".", b" ", b"(", b")", b"1e999", b"9", b"null"])
    return message[:start] + draw(junk) + message[start + draw(st.integers(0, 4)) :]


@given(damaged(PERCEPT) | st.binary())
def test_percepts(message):
    with contextlib.suppress(ProtocolError):
        values = codec.parse_percept(message)
        assert len(values) == 59 and all(map(math.isfinite, values))


@given(damaged(COMMAND) | st.binary())
def test_the_shortcut_for_commands_agrees_with_the_full_parser(message):
    parser = CommandParser()
    parser.parse(COMMAND)
    with contextlib.suppress(ProtocolError):
        angles = parser.angles_only(message)
        motors = parser.parse(message).motors
        assert all(math.isfinite(value) for command in motors.values() for value in command)
        assert angles is None or [[angle, 0, 40, 1, 0] for angle in angles] == list(motors.values())


def test_commands_round_trip():
    parser, targets = CommandParser(), np.linspace(-1, 1, 23)
    assert parser.parse(codec.beam(-1, 2, math.pi) + b"(syn)").beam == [-1, 2, 180]
    assert parser.angles_only(COMMAND) is None and len(parser.parse(COMMAND).motors) == 23
    assert parser.angles_only(ENCODE(targets[None])[0]) == pytest.approx(np.degrees(targets), abs=1e-3)


@pytest.mark.parametrize("seated", WIRED)
@given(data=st.data())
def test_outcomes(seated, data):
    wired = WIRED[seated]
    message = data.draw(damaged(OUTCOMES[seated]) | st.binary())
    with contextlib.suppress(PpomuxError):
        wired.driver.read(wired.link, message)
    observations, rewards, *_ = wired.driver.results(wired.ids, wired.ids >= 0)
    assert np.isfinite(observations["a"]).all() and np.isfinite(rewards).all()


@given(damaged(WIRED[True].hello) | st.binary())
def test_hellos(message):
    driver = RemoteDriver("Wired", 3, 1)
    with contextlib.suppress(PpomuxError):
        driver.welcome(WIRED[True].link, message)
        assert driver.description["render_fps"] > 0


@given(
    st.dictionaries(st.text(max_size=9), st.floats(allow_nan=False) | st.integers(-9, 9) | st.text() | st.booleans())
)
def test_infos_round_trip(info):
    assert wire.unpack_info(wire.pack_info(info | {"dropped at the server": object()})) == info


def test_spaces_survive_strict_json():
    for space in (Nested.observation_space, Nested.action_space):
        assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space
