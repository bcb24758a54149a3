"""Checks the Python package on a device, and prints a Markdown table. Exits with 1 on a failure."""

import argparse
import functools
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import kronrl

LARGE_JOB_SETTINGS: dict[str, Any] = {"n_envs": 4096, "n_steps": 16, "net_arch": [256, 256]}
LARGE_JOB_BATCH_SIZE = 4096 * 16
LARGE_JOB_UPDATES = 600
GYMNASIUM_STEPS = 40_000
# A uniformly random policy scores about 22.
MIN_CARTPOLE_RETURN = 100
# Only a trainer on a GPU reports this metric.
GPU_ONLY_METRIC = "time/compile_seconds"


class CheckError(Exception):
    """A result differs from the expected one."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise CheckError(message)


class RandomImageEnv(gymnasium.Env[Any, Any]):
    """Random images of the smallest size that the Nature network accepts."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (4, 36, 36), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(2)

    def sample_image(self) -> Any:
        return self.np_random.integers(0, 256, (4, 36, 36), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.sample_image(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.sample_image(), float(action), self.np_random.random() < 0.1, False, {}


def serialize_policy(model: kronrl.A2C) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "policy.safetensors")
        model.save(path)
        return path.read_bytes()


def evaluate_on_cartpole(model: kronrl.A2C, episode_count: int = 5) -> float:
    """Returns the mean return of `predict`'s deterministic actions on Gymnasium's CartPole."""
    env, total_reward = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episode_count):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action, _ = model.predict(observation, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward += float(reward)
    return total_reward / episode_count


def check_training(
    make_env: Callable[[], Any], steps: int, expects_gpu: bool | None, **settings: Any
) -> str:
    """Checks learning, `predict`, `save`, `load`, and the device unless `expects_gpu` is None."""
    model = kronrl.A2C(make_env(), seed=0, **settings).learn(steps)
    metrics = model.metrics
    used_gpu = GPU_ONLY_METRIC in metrics
    require(
        expects_gpu in (None, used_gpu),
        f"expected training on the {'GPU' if expects_gpu else 'CPU'},"
        f" but `{GPU_ONLY_METRIC}` is {'present' if used_gpu else 'missing'}",
    )
    training_return, predict_return = metrics["rollout/ep_rew_mean"], evaluate_on_cartpole(model)
    returns = f"return {training_return:.0f} in training and {predict_return:.0f} with predict"
    require(
        min(training_return, predict_return) > MIN_CARTPOLE_RETURN,
        f"{returns}, expected more than {MIN_CARTPOLE_RETURN}",
    )

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "policy.safetensors")
        model.save(path)
        loaded = kronrl.A2C.load(path)
    observations = np.random.default_rng(0).normal(0, 0.1, (256, 4))
    expected, actual = (
        candidate.predict(observations, deterministic=True)[0] for candidate in (model, loaded)
    )
    require(np.array_equal(expected, actual), "the loaded policy's actions differ from the saved")
    return f"{'GPU' if used_gpu else 'CPU'}, {returns}"


def check_tf32_isolation(env: Any, steps: int, **settings: Any) -> str:
    """Checks that the host program's TF32 flags neither affect `precision="f32"` nor change."""
    # Imported here, so that the earlier checks cover a program that does not import torch.
    import torch

    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

    def train_policy(allow_tf32: bool) -> bytes:
        matmul.allow_tf32 = cudnn.allow_tf32 = allow_tf32
        model = kronrl.A2C(env, seed=0, precision="f32", **settings).learn(steps)
        flags = matmul.allow_tf32, cudnn.allow_tf32
        require(
            flags == (allow_tf32, allow_tf32),
            f"training changed the (matmul, cudnn) allow_tf32 flags from {allow_tf32} to {flags}",
        )
        return serialize_policy(model)

    expected = train_policy(allow_tf32=False)
    if train_policy(allow_tf32=True) != expected:
        require(
            train_policy(allow_tf32=False) == expected,
            "the weights differ between two runs with the same seed and the same flags",
        )
        raise CheckError("the weights depend on the host program's allow_tf32 flags")
    return "identical weights, flags unchanged"


def build_checks(device: str, step_scale: float) -> dict[str, Callable[[], str]]:
    def scale_large_job_steps(update_count: int) -> int:
        return max(1, round(update_count * step_scale)) * LARGE_JOB_BATCH_SIZE

    is_gpu = device.startswith("cuda")
    checks: dict[str, Callable[[], str]] = {}
    for requested_device in device, "auto":
        is_explicit = requested_device != "auto"
        check = functools.partial(check_training, device=requested_device)
        # "auto" must choose a GPU for the large job, and is free to choose for the small ones.
        checks[f"{requested_device}: built-in, 4096 x 16, 256-256"] = functools.partial(
            check,
            lambda: "CartPole-v1",
            scale_large_job_steps(LARGE_JOB_UPDATES),
            is_gpu if is_explicit or is_gpu else None,
            **LARGE_JOB_SETTINGS,
        )
        for label, make_env in (
            ("Gymnasium vector environment", lambda: gymnasium.make_vec("CartPole-v1", 4)),
            ("gym:CartPole-v1", lambda: "gym:CartPole-v1"),
        ):
            checks[f"{requested_device}: {label}"] = functools.partial(
                check, make_env, GYMNASIUM_STEPS, is_gpu if is_explicit else None
            )
    checks[f"{device}: host TF32 flags, dense layers"] = lambda: check_tf32_isolation(
        "CartPole-v1", scale_large_job_steps(20), device=device, **LARGE_JOB_SETTINGS
    )
    checks[f"{device}: host TF32 flags, convolutions"] = lambda: check_tf32_isolation(
        RandomImageEnv, 1280, device=device, n_envs=8, n_steps=16, conv="nature"
    )
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="such as cuda, cuda:1 or cpu-libtorch")
    parser.add_argument(
        "--step-scale", type=float, default=1, help="multiplies the large jobs' step counts"
    )
    args = parser.parse_args()

    print("\n| Python package | result | seconds | details |\n|---|---|--:|---|", flush=True)
    tracebacks = []
    for name, check in build_checks(args.device, args.step_scale).items():
        start = time.perf_counter()
        try:
            result, details = "ok", check()
        except Exception as error:
            result, details = "FAILED", str(error).partition("\n")[0]
            tracebacks.append(f"\n{name}:\n{traceback.format_exc()}")
        print(f"| {name} | {result} | {time.perf_counter() - start:.1f} | {details} |", flush=True)
    sys.stderr.writelines(tracebacks)
    sys.exit(1 if tracebacks else 0)


if __name__ == "__main__":
    main()
