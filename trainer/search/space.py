"""Draws a trial's settings from `search.space`, with Optuna's TPE sampler."""

from typing import Any

import optuna

from trainer.settings import Space


def create_study(seed: int, trials: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    random_trials = min(10, max(3, trials // 3))
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
    return optuna.create_study(sampler=sampler)


def suggest(trial: optuna.Trial, space: Space) -> dict[str, dict[str, Any]]:
    """Returns one trial's settings, as sections of a job file."""
    layers = trial.suggest_int("layers", *space.layers)
    width = trial.suggest_int("width", *space.width, log=True)
    learning_rate = trial.suggest_float("learning_rate", *space.learning_rate, log=True)
    activation = trial.suggest_categorical("activation", space.activation)
    batch_size = trial.suggest_categorical("batch_size", space.batch_size)
    return {
        "model": {"hidden_units": (width,) * layers, "activation": activation},
        "train": {"learning_rate": learning_rate, "batch_size": batch_size},
    }
