"""Search for good flags with Optuna.

    pip install optuna
    python examples/tune.py --env-id Pendulum-v1 --trials 30

The study is kept in the folder, so a second start goes on, and several may run at once. The best trial was partly
lucky: hold it against the defaults with `ppomux sweep`, on other seeds.
"""

import argparse
import statistics
from pathlib import Path

import optuna

import ppomux

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--env-id", default="Pendulum-v1")
parser.add_argument("--algorithm", default="ppo_continuous")
parser.add_argument("--total-timesteps", type=int, default=50_000)
parser.add_argument("--trials", type=int, default=30)
parser.add_argument("--seeds", type=int, default=2, help="runs in a trial")
parser.add_argument("--folder", type=Path, default=Path("runs/tune"))
args = parser.parse_args()


def objective(trial: optuna.Trial) -> float:
    flags: dict = {
        "learning_rate": trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True),
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995]),
        "gae_lambda": trial.suggest_float("gae_lambda", 0.8, 0.98),
        "num_steps": trial.suggest_categorical("num_steps", [32, 64, 128]),
    }
    fixed: dict = {"env_id": args.env_id, "algorithm": args.algorithm, "total_timesteps": args.total_timesteps}
    fixed |= {"eval_interval": args.total_timesteps, "animate": False, "exp_name": f"trial-{trial.number}"}
    returns: list[float] = []
    for seed in range(args.seeds):
        result = ppomux.train(seed=seed, **fixed, **flags)
        assert result.eval_return is not None
        returns.append(result.eval_return)
        trial.report(statistics.mean(returns), seed)
        if trial.should_prune():  # clearly behind the earlier trials, so further seeds would be wasted
            raise optuna.TrialPruned
    return statistics.mean(returns)


args.folder.mkdir(parents=True, exist_ok=True)
name, storage = f"{args.env_id} {args.algorithm} {args.total_timesteps}", f"sqlite:///{args.folder}/study.db"
study = optuna.create_study(study_name=name, storage=storage, direction="maximize", load_if_exists=True)
study.optimize(objective, n_trials=args.trials, catch=[ppomux.PpomuxError])
print(f"Best return {study.best_value:.4g}:", *(f"--{k.replace('_', '-')} {v:g}" for k, v in study.best_params.items()))
