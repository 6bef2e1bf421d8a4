"""The stand-in game and our messages, against Unity's own package. `.ci/run` installs that."""

import json
import subprocess

import numpy as np
import pytest

import ppomux
from tests.helpers import ROOT, free_port

PYTHON = ROOT / ".venv" / "share" / "mlagents" / "bin" / "python"


def key(ledger):
    return tuple(int(number) for number in ledger[:3])


@pytest.mark.skipif(not PYTHON.exists(), reason="needs mlagents-envs, in an environment of its own")
@pytest.mark.parametrize("camera", ["png", "grey"])
def test_unitys_package_sees_the_same_steps(game, camera):
    args = f"--agents 3 --awkward --ledger --short 5 --seed 3 --camera {camera}"
    command = [PYTHON, ROOT / "tests" / "unity" / "reference.py", game, str(free_port()), "40", *args.split()]
    reference = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    theirs = {key(step["sensors"][-1]): step for step in reference["seen"]}
    assert reference["stats"]["time_scale"] == [7] and reference["stats"]["gravity"] == [2.5]
    assert len(theirs) > 50 and {tuple(step["ending"]) for step in theirs.values()} > {(False, False)}

    with ppomux.make("Unity-v0", 3, env_kwargs={"path": game, "args": args}) as envs:
        envs.async_reset()
        for _ in range(300):
            obs, rewards, terminated, truncated, info = envs.recv(3)
            for row in range(len(rewards)):
                if step := theirs.pop(key(obs[-1][row]), None):
                    picture, rays, vector, objective, result, ledger = step["sensors"]
                    np.testing.assert_allclose(obs[0][row] / 255, picture, atol=0.5 / 255)
                    assert obs[0][row].any()
                    for ours, expected in zip(obs[1:], (rays, vector, ledger), strict=True):
                        np.testing.assert_array_equal(ours[row], expected)
                    assert rewards[row] == pytest.approx(step["reward"])
                    assert [terminated[row], truncated[row]] == step["ending"]
                    assert info["action_mask"][row].tolist() == step["legal"]
                    assert (info["objective"][row], info["time_left"][row]) == (np.argmax(objective), result[0])
            count = obs[-1][:, 2].astype(int)
            keys = np.stack([info["action_mask"][:, 1], count % 3, count // 3 % 3], axis=1)
            envs.send({"continuous": np.cos(count)[:, None], "discrete": keys}, info["env_id"])
    assert not theirs
