"""The flags of a run that are not about learning. Every algorithm's `Args` has them."""

from dataclasses import dataclass
from typing import ClassVar

from ppomux.algos.support.flags import Count, Finite, Natural, PathText
from ppomux.envs.recipe import Recipe


@dataclass
class RunArgs(Recipe):
    algorithm: ClassVar[str]
    tuned: ClassVar[tuple[str, ...] | None] = None  # if not None, only these learning flags take an env's tuned values
    sources: ClassVar[dict[str, str] | None] = None  # `resolve` notes here where each value came from

    # A run must know these too. An algorithm file declares them again, with its own defaults.
    # --- learning
    total_timesteps: Count = 1
    num_envs: Count = 1
    num_steps: Count = 1
    scale_actions: bool = True
    """map the policy's -1 to 1 onto the action's bounds"""

    # --- game
    agent_ids: bool = True
    """tell a policy that plays several of a game's agents which one it is playing"""
    self_play: bool = False
    """play each side of a game in turn, against the newest policy and a pool of past ones"""
    pool_size: Count = 10
    """how many past policies self-play keeps"""
    snapshot_interval: Count | None = None
    """steps between the policies that join the pool (if None: a fiftieth of the run)"""
    eval_opponent: tuple[str, ...] = ()
    """the opponents in evaluations, which are not trained against (if none: those of --opponent, or else random)"""

    # --- run
    seed: Natural = 1
    """seeds the weights, the action noise and every env"""
    exp_name: str | None = None
    """a name for the run folder (if None: the algorithm's)"""
    run_dir: PathText | None = None
    """the run folder, new or empty (if None: runs/ENV__NAME__SEED__TIME)"""
    resume: PathText | None = None
    """continue this run folder; flags given here override its saved ones"""
    init_from: PathText | None = None
    """start a new run from the weights of this checkpoint or run"""
    config: PathText | None = None
    """a TOML file of flags, or a run's args.json; flags given here override it"""
    checkpoint_interval: Natural = 250_000
    """steps between numbered checkpoints; 0 turns them off"""
    keep_checkpoints: Count = 5
    """how many numbered checkpoints to keep"""
    track: bool = False
    """mirror the TensorBoard data to Weights & Biases"""
    wandb_project_name: str = "ppomux"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""

    # --- evaluation
    eval_interval: Natural = 250_000
    """steps between evaluations; 0 turns them off"""
    eval_episodes: Count = 8
    """episodes in an evaluation"""
    eval_max_steps: Count | None = None
    """cut an evaluation's episodes at this length (if None: the env's time limit, or else 10,000)"""
    stop_at_return: Finite | None = None
    """end the run when an evaluation's mean return reaches this"""
    animate: bool = True
    """show the start of an evaluation episode in TensorBoard, if the env can draw itself"""

    # --- hardware
    device: str = "cpu"
    """where the networks run: cpu, cuda or cuda:N"""
    cpus: Count | None = None
    """confine the trainer and its servers to this many cores"""
    threads: Count | None = None
    """torch's threads during updates (if None: by the network's size and the cores that are idle)"""
    memory_limit: str | None = None
    """save and stop before the trainer and its servers together pass this size, such as 8G"""
