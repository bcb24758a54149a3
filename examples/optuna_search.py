"""Searches for settings with Optuna, and prunes trials that score below the median."""

import optuna

import kronrl

TOTAL_TIMESTEPS = 100_000


def evaluate_trial(trial: optuna.Trial) -> float:
    model = kronrl.A2C(
        "Pendulum-v1",
        seed=trial.number,
        gamma=1 - trial.suggest_float("horizon", 0.003, 0.3, log=True),
        kfac={"kl": trial.suggest_float("kl", 1e-4, 0.1, log=True)},
        log={"every": TOTAL_TIMESTEPS // 10},
    )

    def report_metrics(metrics: dict[str, float]) -> None:
        trial.report(metrics["rollout/ep_rew_mean"], int(metrics["time/total_timesteps"]))
        if trial.should_prune():
            raise optuna.TrialPruned

    return model.learn(TOTAL_TIMESTEPS, callback=report_metrics).metrics["rollout/ep_rew_mean"]


def main() -> None:
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=TOTAL_TIMESTEPS // 2),
    )
    study.optimize(evaluate_trial, n_trials=20)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"best return {study.best_value:.0f} with {study.best_params}; pruned {len(pruned)}")


if __name__ == "__main__":
    main()
