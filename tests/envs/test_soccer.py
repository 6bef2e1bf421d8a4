"""T1Soccer-v0: its referee, what a player knows and may do, and its draft."""

import json
import types

import numpy as np
import onnxruntime
import pytest

import ppomux as package
from ppomux.envs.robocup.soccer import conduct, flat, mind, rules
from ppomux.envs.robocup.soccer.rules import FREE_KICK, GOAL_KICK, KICK_OFF
from ppomux.envs.robocup.soccer.table import WEIGHTS, Soccer
from ppomux.envs.robocup.t1 import BALL_TO_SI, WIRE_TO_SI, wrap
from tests.helpers import PRETRAINED

SHIPPED = PRETRAINED / "t1_soccer.pt"
TINY = "--env-id T1Soccer-v0 --self-play --num-envs 6 --num-steps 16 --num-minibatches 2 --hidden 8 --eval-interval 0"


def game(ball, places=(-20, -21, 20, 21), **fields):
    games = rules.new_games(1, len(places))
    games.playing, games.scale, games.taker, games.toucher, games.ball, games.place = True, 1, -1, -1, ball, places
    for name, value in fields.items():
        games[name] = value
    return games


@pytest.mark.parametrize(
    ("was", "ball", "fields", "goal", "restart", "spot"),
    [
        (27, 28 + 1j, {"last_side": 1}, 1, (0, 0), 28 + 1j),
        (-27, -28, {"last_side": 1}, -1, (0, 0), -28),
        (27 + 3j, 28 + 1j, {"last_side": 1}, 0, (GOAL_KICK, -1), 25.5),  # it crossed the line beside the goal
        (27 + 5j, 28 + 5j, {"last_side": -1}, 0, (FREE_KICK, 1), 27.5 + 18j),
        (3 - 17j, 5 - 19j, {"last_side": 1}, 0, (FREE_KICK, -1), 4 - 18j),
        (27, 28, {"last_side": 1, "indirect": 1}, 0, (GOAL_KICK, -1), 25.5),  # straight from the kick-off
    ],
)
def test_a_ball_that_leaves_the_field_gives_a_goal_or_a_restart(was, ball, fields, goal, restart, spot):
    games = game(ball, **fields)
    assert rules.referee(games, np.array([was + 0j])).goal == goal
    assert (games.restart[0], games.restart_side[0]) == restart and games.ball[0] == pytest.approx(spot, abs=0.05)


@pytest.mark.parametrize(("places", "fields", "guilty"), [
    ((-5, -6, 5, 6), {"restart": FREE_KICK, "restart_side": 1}, [2]),
    ((1, 7, -9, 9), {"restart": KICK_OFF, "restart_side": 1}, [1, 2]),
    ((2, 1, 7, 9), {"restart": KICK_OFF, "restart_side": 1}, [0]),
    ((25, 20, 26, 9), {"restart": GOAL_KICK, "restart_side": -1, "ball": 25.5}, [0]),
    ((-25, -26, -27, -24.5, 2, 3), {}, [2]),
])  # fmt: skip
def test_a_robot_in_a_forbidden_place_is_put_beside_the_field(places, fields, guilty):
    games = game(**{"ball": 0} | fields, places=places)
    assert np.flatnonzero(rules.referee(games, games.ball.copy()).penalised).tolist() == guilty
    assert np.flatnonzero(np.abs(games.place.imag) > rules.SIDE_LINE).tolist() == guilty


@pytest.mark.parametrize(("touchers", "restart_side"), [([0, 0], -1), ([0, 1, 0], 0), ([0, 2, 0], 0)])
def test_who_takes_a_restart_may_not_touch_the_ball_next(touchers, restart_side):
    games = game(3, restart=FREE_KICK, restart_side=1)
    for toucher in touchers:
        games.toucher, games.decisions = toucher, games.decisions + 10
        rules.referee(games, games.ball.copy())
    assert games.restart_side == restart_side


def drawn_minds(rng, count=300):
    """Robots that have seen half of the things, twice."""
    nothing, field = np.zeros((count, 1)), (rules.GOAL_LINE, rules.SIDE_LINE, rules.CIRCLE)
    pose = rng.uniform(-1, 1, (3, count, 1)) * np.reshape([25, 17, np.pi], (3, 1, 1))
    play = rng.integers(-1, 2, (count, 1)), 1.0 * (rng.random((count, 1)) < 0.3), nothing
    now = mind.Now(*pose, nothing, nothing, nothing + 1, *play, *(nothing + size for size in field))
    places, seen = pose[:2] + rng.normal(0, 3, (2, count, 7)), 1.0 * (rng.random((count, 7)) < 0.5)
    return now, [mind.Sight(*(places + rng.normal(0, 0.2, places.shape)) * seen, seen, seen) for _ in range(2)]


def think(now, sights, values):
    memory = mind.Memory(*(np.zeros((len(now.x), width)) for width in mind.Memory.widths(3)))
    for sight in sights:
        memory = mind.remember(memory, sight, now)
    orders = conduct.obey(conduct.wishes(np.arange(len(now.x))[:, None] % 3, values, memory, now), memory, now)
    known = memory.fresh[:, :1] > 0  # a ball that was never seen is taken to be on the centre spot
    return np.hstack([mind.observe(memory, now), *orders, mind.look(memory, now)]) * known


def test_a_player_thinks_the_same_on_either_side_and_whatever_the_numbers_are():
    now, sights = drawn_minds(rng := np.random.default_rng(0))
    values = rng.uniform(conduct.ACTIONS[1].low, conduct.ACTIONS[1].high, (len(now.x), 5))
    thoughts = think(now, sights, values)
    assert thoughts.std(0).max() > 1

    other_end = now._replace(x=-now.x, y=-now.y, heading=wrap(now.heading + np.pi), side=-now.side)
    assert think(other_end, [s._replace(x=-s.x, y=-s.y) for s in sights], values) == pytest.approx(thoughts, abs=1e-6)
    renumbered = [mind.Sight(*(part[:, [0, 3, 1, 2, 5, 6, 4]] for part in sight)) for sight in sights]
    assert think(now, renumbered, values) == pytest.approx(thoughts, abs=1e-6)


def test_on_the_draft_a_robot_does_not_see_what_is_behind_it():
    pitch, games = flat.Flat(1, 2), game(3, places=(0, -3), moved=True)
    pitch.seed(np.random.default_rng(0))
    sight = pitch.play(np.array([0]), games, conduct.Orders(*np.zeros((2, 1, 2, 3))), np.zeros((1, 2)))
    assert sight.count[0, 0, [0, 2]].tolist() == [1, 0] and sight.x[0, :, 0] == pytest.approx(3, abs=0.2)


def run_at_the_ball(physics, beside):
    """Where the ball is two seconds after a robot has run at 1.2 m/s past a place so far beside it, in 20 games."""
    table = Soccer(20, (), True, players=1, physics=physics)
    table._seed(0)
    games, orders = table.games, conduct.Orders(*np.zeros((2, 20, 2, 3)))
    orders.walk[:, 0, 0] = 1.2
    games.playing, games.moved, games.ball_moved, games.place, games.ball = True, True, True, (-9, 15j), -15
    for decision in range(20):
        if decision == 10:
            spot = games.place[:, 0] + (np.linspace(0.6, 0.8, 20) + 1j * beside) * np.exp(1j * games.heading[:, 0])
            games.ball, games.ball_moved, facing = spot, True, np.exp(1j * games.heading[:, 0])
        table.pitch.play(np.arange(20), games, orders, np.zeros((20, 2)))
    return (games.ball - spot) / facing


@pytest.mark.parametrize(("beside", "least", "most"), [(0.05, 2, 4), (-0.35, 0, 0.05)])
def test_a_running_robot_drives_the_ball_as_far_on_the_draft_as_on_physics(beside, least, most):
    for physics in ("draft", "exact"):
        assert least <= np.median(np.abs(run_at_the_ball(physics, beside))) <= most


@pytest.mark.parametrize(("speed", "may"), [(-0.3, 0), (0, 1), (0.7, 1), (1.3, 0)])
def test_a_pass_starts_only_from_a_pace_that_the_skill_can_take(speed, may):
    now = mind.Now(*np.reshape([0, 0, 0, 0, 0, 1, 0, 0, 0, 27.5, 18, 5.5], (-1, 1, 1)))
    memory = mind.Memory(*(np.zeros((1, width)) for width in mind.Memory.widths(3)))
    memory.x[0, 0], memory.fresh[0, 0], memory.motion[0, 0], memory.walk[0, 0] = 0.7, 1, speed, speed
    assert mind.may_pass(memory, now) == may


def test_a_player_that_has_lost_the_ball_turns_whatever_its_policy_says():
    now, _ = drawn_minds(rng := np.random.default_rng(0))
    memory = mind.Memory(*(np.zeros((len(now.x), width)) for width in mind.Memory.widths(3)))
    walk = conduct.wishes(0 * now.x + conduct.WALK, rng.uniform(-1, 1, (len(now.x), 5)), memory, now).walk
    assert (np.abs(walk) == (0, 0, 1)).all()


@pytest.mark.parametrize("obeys", [True, False])
def test_players_who_would_rush_at_the_ball_keep_the_rules_of_a_kick_off(obeys, monkeypatch):
    if not obeys:
        monkeypatch.setattr(conduct, "obey", lambda orders, *_: orders)
    table, rng, penalties = Soccer(20, (), True, physics="draft"), np.random.default_rng(0), 0
    table._seed(0)
    games, memory = table.games, table.memory
    games.playing = True
    for number, each in enumerate(games):
        rules.kick_off(each, (1, -1)[number % 2], rng)
    for _ in range(50):
        now = table.now(games)
        rush = conduct.Orders(np.array([2.0, 0, 0]) * (now.restart < 0), np.zeros((20, 6, 3)))
        sight = table.pitch.play(np.arange(20), games, conduct.obey(rush, memory, now), mind.look(memory, now)[..., 0])
        memory = table.remembered(memory, sight, table.now(games))
        penalties += rules.referee(games, games.ball.copy()).penalised.sum()
    assert (penalties == 0) == obeys


def allowed_pace(place, ball, opponent, restart=0):
    """What the guard leaves of 1 m/s, for a robot that faces the ball."""
    pose = place.real, place.imag, np.angle(ball - place)
    now = mind.Now(*np.reshape([*pose, 0, 0, 1, restart, 0, 0, 27.5, 18, 5.5], (-1, 1, 1)))
    places, seen = np.array([[ball, 0, 0, 0, opponent, 0, 0]]), np.array([[1.0, 0, 0, 0, 1, 0, 0]])
    memory = mind.Memory(*(np.zeros((1, width)) for width in mind.Memory.widths(3)))
    memory = mind.remember(memory, mind.Sight(places.real, places.imag, seen, seen), now)
    return conduct.obey(conduct.Orders(np.array([[1.0, 0, 0]]), np.zeros((1, 3))), memory, now).walk[0, 0]


@pytest.mark.parametrize(
    ("ball", "opponent", "stops"),
    [(5 + 5j, 6 + 5j, False), (5 + 16j, 6 + 16j, True), (5 + 16j, 15, False), (25, 26, True), (25, 15, False)],
)
def test_a_player_keeps_from_a_tackle_that_could_have_it_removed(ball, opponent, stops):
    """It runs at the ball from 2 m. Were that knocked out of play, the referee would find it too near."""
    forward = allowed_pace(ball - 2, ball, opponent)
    assert forward < 0 if stops else forward == pytest.approx(1)


@pytest.mark.parametrize("wing", [1, -1])
@pytest.mark.parametrize(
    ("across", "way", "brakes"), [(11, 1j, True), (11, 1, False), (11, -1j, False), (9, 1j, False)]
)
def test_a_player_does_not_dribble_at_a_side_line_that_it_would_be_too_near(across, way, brakes, wing):
    ball, way = 5 + 1j * wing * across, complex(way.real, wing * way.imag)
    assert allowed_pace(ball - 0.7 * way, ball, -20) == pytest.approx(0.1 if brakes else 1, abs=0.02)


@pytest.mark.parametrize(("restart", "pushes"), [(1, False), (0, True)])
def test_a_player_does_not_push_an_opponent_into_the_circle_of_a_restart(restart, pushes):
    assert (allowed_pace(-7 + 0j, 0j, -6.3, restart) > 0) == pushes


@pytest.mark.parametrize("scale", [0.4, 1])
def test_a_set_piece_starts_on_a_side_line_with_nobody_in_a_forbidden_place(scale):
    games, rng = rules.new_games(500, 6), np.random.default_rng(0)
    games.playing, games.scale = True, scale
    for number, each in enumerate(games):
        rules.set_piece(each, (1, -1)[number % 2], rng)
    assert np.abs(games.ball.imag) == pytest.approx(scale * rules.SIDE_LINE, abs=0.05)
    assert (games.restart_side * games.ball.real > 0.99 * scale * rules.GOAL_LINE).mean() == pytest.approx(
        0.33, abs=0.06
    )
    assert not rules.referee(games, games.ball.copy()).penalised.any() and (games.restart == FREE_KICK).all()


def test_who_took_a_restart_is_barred_until_it_sees_another_robot_speed_the_ball_up():
    memory = mind.Memory(*(np.zeros((1, width)) for width in mind.Memory.widths(3)))
    # It passes, loses sight of the ball, finds it far from where it thought and beside a teammate, who then plays it.
    balls, barred = [0.5, 0.5, 1.5, 2.5, None, None, None, 10, 10, 10, 11], []
    for decision, ball in enumerate(balls):
        now = mind.Now(*np.reshape([0, 0, 0, 0, 0, 1, decision == 0, 0, 0, 27.5, 18, 5.5], (-1, 1, 1)))
        seen = np.array([[ball is not None, 0, 1.0, 0, 0, 0, 0]])
        sight = mind.Sight(seen * [ball or 0, 0, 10.5, 0, 0, 0, 0], 0 * seen, seen, seen)
        memory = mind.remember(memory, sight, now)
        barred.append(memory.barred.item())
    assert barred == [0, *[1] * 9, 0]


def test_lining_up_leads_to_a_shot_on_the_draft():
    table, nobody = Soccer(20, (), True, players=1, physics="draft"), types.SimpleNamespace(add_batch=lambda *_: None)
    table._seed(0)
    table._begin(worlds := np.arange(20), nobody)
    games, scored = table.games, np.zeros(20, bool)
    games.ball, games.restart, games.restart_side, games.indirect, games.playing[:, 1] = 16 + 3j, 0, 0, 0, False
    games.place[:, 0], games.place[:, 1] = games.ball + 3 * np.exp(0.3j * worlds), rules.BENCH
    games.heading[:, 0], table.memory.x[..., 0], table.memory.y[..., 0] = wrap(0.3 * worlds + np.pi), 16, 3
    for _ in range(80):
        passes = conduct.options(table.memory, table.now(games))[..., conduct.PASS].ravel() > 0
        choices = np.where(passes, conduct.PASS, conduct.LINE_UP)
        table._actions[:] = table.actions.pack_batch((choices, np.zeros((40, 5))), 40, Exception)
        table._play(np.flatnonzero(~scored), nobody)
        if (scored := games.ball.real > rules.GOAL_LINE).all():
            break
    assert scored.sum() >= 17


@pytest.mark.parametrize(("progress", "aided", "direct"), [(0.2, 0, 0.35), (0.55, 0.5, 0.35), (1, 1, 0)])
def test_training_takes_choices_from_some_teams(progress, aided, direct, monkeypatch):
    """Every robot is told that it could walk or line up."""
    monkeypatch.setattr(conduct, "options", lambda _, now: np.ones(now.x.shape) * [1, 1, 0])
    table = Soccer(400, (), True, players=2, physics="draft")
    table._seed(0)
    table.set_progress(progress)
    table._begin(worlds := np.arange(400), types.SimpleNamespace(add_batch=lambda *_: None))
    table.games.restart_side = 0
    masks = table._options(worlds, table.games, table.memory, table.now(table.games))
    home, away = np.split(masks, 2, axis=1)
    assert masks.any(2).all() and home[..., conduct.WALK].all() and (home[:, 0] == home[:, 1]).all()
    assert home[..., conduct.LINE_UP].mean() == pytest.approx(aided, abs=0.08 * (0 < aided < 1))
    assert (~away[..., conduct.WALK]).sum(1).mean() == pytest.approx(direct, abs=direct / 4)


def test_a_robot_pays_for_losing_sight_of_the_ball():
    weights = dict.fromkeys(WEIGHTS, 0) | {"blind": -1}
    table, told = Soccer(1, (), True, players=1, physics="draft", reward_weights=weights), []
    answer = types.SimpleNamespace(add_batch=lambda _, outcomes: told.append(outcomes.rewards.tolist()))
    table._seed(0)
    table._begin(world := np.array([0]), answer)
    games = table.games
    games.restart, games.restart_side, games.place, games.heading = 0, 0, (-9, 9), 0  # the second looks away
    for _ in range(10):
        table._play(world, answer)
    assert told[1] == [0, 0] and told[-1] == [0, -1]


def test_the_shipped_file_decides_as_the_policy_does_in_the_env(monkeypatch):
    """It gets what the first robot senses in a game on exact physics, and keeps its own state."""
    file, policy = onnxruntime.InferenceSession(PRETRAINED / "skills/soccer.onnx"), package.load(SHIPPED)
    table, world, sensed, glimpse = Soccer(1, (), True, players=2), np.array([0]), [], mind.glimpse
    monkeypatch.setattr(mind, "glimpse", lambda *given: sensed.append(given[2:]) or glimpse(*given))
    nobody = types.SimpleNamespace(add_batch=lambda *_: None)
    table._seed(0)
    table._begin(world, nobody)
    state, compared = np.zeros(file.get_inputs()[-1].shape, np.float32), 0
    state[0, 0] = 1  # its first decision is due after ten cycles, when the env's second is
    table.memory, walk, kick = mind.Memory(*(0 * part for part in table.memory)), *np.zeros((2, 1, 3))
    lost = conduct.LOST
    for decision in range(60):
        monkeypatch.setattr(conduct, "LOST", lost * bool(decision))  # until the file's first, the robot stands still
        now = table.now(table.games)
        masks = conduct.options(table.memory, now)[0] > 0
        choices, values = policy(mind.observe(table.memory, now)[0], {"action_mask": masks})
        table._actions[:] = table.actions.pack_batch((choices, values * bool(decision)), 4, Exception)
        table._play(world, nobody)
        assert walk[0] == pytest.approx(table.orders.walk[0, 0], abs=0.02)
        assert not decision or kick[0] == pytest.approx(table.orders.kick[0, 0], abs=0.05)
        compared += abs(walk[0, 0]) > 0.3
        for percept, reports in sensed[-mind.CYCLES :]:
            seen = np.zeros((1, 23, 3))
            seen[0, [0, 2, 12, 13]] = reports[0, [0, 2, 3, 4]] / BALL_TO_SI[:3]
            feed = {"sensors": percept.values[:1] / WIRE_TO_SI, "seen": seen, "override": np.zeros((1, 7))}
            feed |= {"game": np.hstack(table.now(table.games)[3:]).reshape(9, 4).T[:1], "state": state}
            walk, kick, _, _, state = file.run(None, {name: np.float32(rows) for name, rows in feed.items()})
    assert compared > 20


@pytest.mark.parametrize("command", ["train-hybrid", "train-recurrent"])
def test_a_run_resumes_plays_with_any_number_and_exports(command, ppomux):
    ppomux(f"{command} {TINY} --total-timesteps 200 --run-dir run")
    ppomux(f"{command} --resume run --total-timesteps 400")
    figures = json.loads(
        ppomux("eval run --opponent random --episodes 2 --env-kwargs players=1 --physics draft --json")
    )
    assert figures["episodes"] == 2
    ppomux("export run --skill --out soccer.onnx")
    player = onnxruntime.InferenceSession("soccer.onnx")
    outputs = player.run(None, {entry.name: np.ones(entry.shape, np.float32) for entry in player.get_inputs()})
    assert [output.shape for output in outputs[:4]] == [(1, 3), (1, 3), (1, 2), (1, 23, 6)]
    assert all(np.isfinite(output).all() for output in outputs) and package.load("run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-kwargs players=4", "from 1 to 3 players"),
        ("--env-kwargs skills=.", "give flat=FILE too"),
        ("--env-kwargs skills=. --physics exact", "must be a folder with any of walk.onnx"),
        ("--env-kwargs flat=no.npz", "cannot read no.npz"),
        (f"--env-kwargs flat={SHIPPED}", "is not a draft as benchmarks/fit_flat.py writes it"),
        ("--reward-weights goals=2", "the terms are goal, "),
        ("--no-self-play --agents left_0 --opponent random", "a whole team learns"),
        ("--server official", "--server"),
    ],
)
def test_what_it_cannot_do_is_named(flags, cause, refusal):
    assert cause in refusal(f"train-hybrid {TINY} {flags}")
