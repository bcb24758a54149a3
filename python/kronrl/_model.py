"""The model, with a Stable-Baselines3-style API. All training runs in the native module."""

import os
from collections.abc import Callable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from ._native import InferencePolicy, NativeTrainer

if TYPE_CHECKING:
    from ._predictor import Predictor

Path = str | PathLike[str]
Callback = Callable[[dict[str, float]], bool | None]


class A2C:
    """An actor-critic, trained by backprop or coagents, with K-FAC or a first-order optimizer.

    `env` is an id or settings file as on the command line, a function or class that creates a
    Gymnasium environment, one such environment, a Gymnasium vector environment, or an EnvPool.

    Other keyword arguments are settings, by unqualified name (`gamma=0.98`) or as a table
    (`kfac={"kl": 0.01}`). With `run_dir`, the model writes a run directory as the command does.
    """

    def __init__(
        self,
        env: Any,
        *,
        optimizer: str | None = None,
        update: str | None = None,
        seed: int | None = None,
        run_dir: Path | None = None,
        **settings: Any,
    ) -> None:
        named_settings = {"optimizer": optimizer, "update": update, "seed": seed}
        self._trainer: NativeTrainer | None = _create_trainer(
            env, named_settings | settings, None, run_dir
        )
        self._predictor: Predictor | None = None

    @classmethod
    def load(
        cls, path: Path, env: Any = None, *, run_dir: Path | None = None, **settings: Any
    ) -> "A2C":
        """Loads a policy file or a run directory. No code that the file refers to is executed.

        `learn` continues from its weights and settings with a new optimizer, on `env` if set.
        """
        from ._predictor import Predictor

        model, policy = cls.__new__(cls), InferencePolicy.load(path)
        model._predictor = Predictor(policy)
        needs_trainer = env is not None or run_dir is not None or settings
        model._trainer = _create_trainer(env, settings, policy, run_dir) if needs_trainer else None
        return model

    def learn(self, total_timesteps: float, callback: Callback | None = None) -> "A2C":
        """Trains for `total_timesteps` more steps. Schedules are rescaled to the new total.

        `callback` receives the metrics, keyed by TensorBoard tag, every `log.every` steps and at
        the end. It stops training by returning False.
        """
        if not 1 <= total_timesteps <= 2**53:
            raise ValueError(f"total_timesteps must be from 1 to 2**53, not {total_timesteps}")
        trainer = self._trainer or _create_trainer(None, {}, self._get_predictor().policy, None)
        self._trainer = trainer
        trainer.add_timesteps(int(total_timesteps))
        is_finished = False
        try:
            while not is_finished:
                self._predictor = None
                is_finished, is_log_due = trainer.train_time_slice(callback is not None)
                if callback is not None and (is_log_due or is_finished):
                    should_continue = callback(self.metrics)
                    if should_continue is not None and not should_continue:
                        break
        finally:
            trainer.flush()
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        """Returns `(action, None)` for one unnormalized observation or for a batch.

        `state` and `episode_start` are for recurrent policies, and are ignored.
        """
        predictor = self._predictor or self._get_predictor()
        return predictor.select_actions(observation, action_masks, deterministic), None

    def save(self, path: Path) -> None:
        """Writes the policy file that `load` and the command line read."""
        self._get_predictor().policy.save(path)

    @property
    def num_timesteps(self) -> int:
        """Environment steps that this object has trained for."""
        return self._trainer.steps() if self._trainer else 0

    @property
    def metrics(self) -> dict[str, float]:
        """Metrics of the last update and the last 100 episodes, keyed by TensorBoard tag."""
        metrics = self._trainer.metrics() if self._trainer and self.num_timesteps else {}
        return metrics | {"time/total_timesteps": self.num_timesteps}

    @property
    def settings(self) -> str:
        """The policy's settings, as a TOML file with their help text."""
        return self._get_predictor().policy.settings()

    def _get_predictor(self) -> "Predictor":
        # NumPy is imported lazily, so that the command starts without it.
        from ._predictor import Predictor

        if self._predictor is None:
            assert self._trainer is not None
            self._predictor = Predictor(self._trainer.create_inference_policy())
        return self._predictor


def _create_trainer(
    env: Any, settings: dict[str, Any], initial_policy: InferencePolicy | None, run_dir: Path | None
) -> NativeTrainer:
    overrides = {
        name: _to_builtin_types(value) for name, value in settings.items() if value is not None
    }
    # `update` and `optimizer` go first: they determine how a name like `learning_rate` resolves.
    overrides = {
        name: overrides[name] for name in ("update", "optimizer") if name in overrides
    } | overrides
    if isinstance(env, str | PathLike) or (env is None and initial_policy):
        return NativeTrainer(os.fspath(env or ""), overrides, initial_policy, None, None, run_dir)

    from ._in_process import InProcessEnvFactory

    factory = InProcessEnvFactory(env, overrides)
    return NativeTrainer(
        factory.registered_id, overrides, initial_policy, factory, factory.env_count, run_dir
    )


def _to_builtin_types(value: Any) -> Any:
    """Converts tuples, arrays, mappings and paths to lists, dicts and scalars, recursively."""
    if isinstance(value, Mapping):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
