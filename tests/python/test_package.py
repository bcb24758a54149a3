"""The Python package, as installed from its wheel."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import envpool
import envs
import gymnasium
import numpy as np
import pytest
from conftest import (
    MODES,
    ROOT,
    read_episodes,
    read_files,
    run_expecting_error,
    run_expecting_success,
    run_json,
)
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from safetensors.numpy import load_file
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import kronrl


def run_python(*args):
    return subprocess.run([sys.executable, *args], check=True, capture_output=True, text=True)


@pytest.mark.parametrize(("update", "optimizer"), MODES)
def test_a_seed_gives_the_same_file_as_on_the_command_line(update, optimizer):
    model = kronrl.A2C("CartPole-v1", optimizer=optimizer, update=update, seed=3, gamma=0.98)
    model.learn(20_000, callback=lambda _: model.predict(np.zeros(4)) and None).save("from_python")
    mode_flags = ["--update", update, "--optimizer", optimizer]
    run_expecting_success(
        "train", "CartPole-v1", *mode_flags, "--seed=3", "--steps=2e4", "--out=run", a2c__gamma=0.98
    )
    assert Path("from_python").read_bytes() == read_files("run")["policy.safetensors"]


def test_sb3_evaluates_a_model_and_the_command_shares_its_files():
    kronrl.A2C("CartPole-v1", run_dir="run").learn(30_000).learn(30_000)
    assert run_json("resume", "run", "--steps=8e4")["steps"] == 80_000
    model = kronrl.A2C.load("run")
    mean, _ = evaluate_policy(model, Monitor(gymnasium.make("CartPole-v1")), n_eval_episodes=5)
    assert mean >= 475
    assert model.learn(5000).metrics["rollout/ep_rew_mean"] > 300


def make_vector_env(mode):
    return gymnasium.make_vec("CartPole-v1", 4, "sync", vector_kwargs={"autoreset_mode": mode})


SOURCES = {
    "lambda": lambda: lambda: gymnasium.make("CartPole-v1"),
    "environment": lambda: gymnasium.make("CartPole-v1"),
    "native vector": lambda: gymnasium.make_vec("CartPole-v1", 4),
    "async": lambda: gymnasium.make_vec("CartPole-v1", 2, "async"),
    "envpool": lambda: envpool.make("CartPole-v1", "gymnasium", num_envs=4),
    **{mode.name: lambda mode=mode: make_vector_env(mode) for mode in AutoresetMode},
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_environment_object_trains(source):
    model = kronrl.A2C(SOURCES[source]()).learn(25_000)
    assert model.metrics["rollout/ep_rew_mean"] > 100


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_steps_affect_no_episode_normalizer_or_loss(mode):
    counters = SyncVectorEnv([envs.Counter] * 2, autoreset_mode=mode)
    model = kronrl.A2C(counters, n_steps=20, run_dir="run", gamma=0, norm_reward=False)
    metrics = model.learn(20_000).metrics
    assert {tuple(episode) for episode in read_episodes("run")} == {("4.0", "4")}
    assert len(read_episodes("run")) * 4 == model.num_timesteps
    assert "rollout/success_rate" in metrics
    # Every reward is 1. An autoreset step's 0 in the same state would leave a value error.
    assert metrics["train/value_loss"] < 1e-4
    # The counts 0 to 3 are acted on equally often, and the final observation, 4, never.
    mean = re.search(rb'\\"mean\\":\[([\d.]+)', read_files("run")["policy.safetensors"])[1]
    assert float(mean) == pytest.approx(1.5, abs=1e-3)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env_class", [envs.InfoMask, envs.MethodMask])
def test_masks_propagate_through_vector_environments(mode, env_class):
    model = kronrl.A2C(SyncVectorEnv([env_class] * 4, autoreset_mode=mode)).learn(8000)
    assert model.predict([2], deterministic=True)[0] == 1
    assert model.predict([2], action_masks=[True, False, False, False])[0] == -1


def test_predict_supports_nested_spaces_batched_and_unbatched():
    quiz = envs.Quiz("nested", "mixed")
    model = kronrl.A2C(lambda: envs.Quiz("nested", "mixed"), update="coagent").learn(40_000)
    observations = [quiz.encode_observation(k) for k in range(4)]
    for k, observation in enumerate(observations):
        action, _ = model.predict(observation, deterministic=True)
        assert (
            quiz.action_space["gear"].contains(action["gear"])
            and quiz.compute_reward(action, k) > 0.95
        )
    batch = gymnasium.vector.utils.concatenate(
        quiz.observation_space,
        observations,
        gymnasium.vector.utils.create_empty_array(quiz.observation_space, 4),
    )
    assert model.predict(batch, deterministic=True)[0]["gear"].tolist() == [0, 0, 1, 1]


def test_a_callback_receives_metrics_and_can_stop_the_run():
    received_metrics = []
    model = kronrl.A2C("CartPole-v1", log={"every": 1280})
    model.learn(1e6, lambda metrics: received_metrics.append(metrics) or len(received_metrics) < 3)
    assert [metrics["time/total_timesteps"] for metrics in received_metrics] == [1280, 2560, 3840]
    assert model.num_timesteps == 3840 and "train/value_loss" in received_metrics[0]


def test_other_threads_run_during_training_and_ctrl_c_stops_it():
    def sleep_then_interrupt():
        # Each sleep reacquires the GIL. Doing so only between time slices would take 25 s.
        for _ in range(500):
            time.sleep(1e-4)
        signal.raise_signal(signal.SIGINT)

    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = kronrl.A2C("CartPole-v1", run_dir="run")
    threading.Timer(0.1, sleep_then_interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn(1e7)
    assert 0 < model.num_timesteps < 1e7
    model.save("now.safetensors")
    saved, current = load_file("run/policy.safetensors"), load_file("now.safetensors")
    assert all(np.array_equal(saved[name], current[name]) for name in current)


def test_errors_are_builtin_exceptions():
    class FailingEnv(envs.Counter):
        def step(self, action):
            raise KeyError("injected")

    model = kronrl.A2C("CartPole-v1")
    cases = [
        (ValueError, "did you mean `a2c.gamma`", lambda: kronrl.A2C("CartPole-v1", gama=0.9)),
        (ValueError, "use `kfac.kl`", lambda: kronrl.A2C("CartPole-v1", learning_rate=0.1)),
        (ValueError, "cannot be copied", lambda: kronrl.A2C(envs.Counter(), n_envs=4)),
        (ValueError, "Text", lambda: kronrl.A2C(envs.Wordy)),
        (TypeError, "not int", lambda: kronrl.A2C(3)),
        (KeyError, "injected", lambda: kronrl.A2C(FailingEnv).learn(100)),
        (FileNotFoundError, "nothing", lambda: kronrl.A2C.load("nothing")),
        (ValueError, r"shape \(4,\)", lambda: model.predict(np.zeros(5))),
        (ValueError, "NaN at index 1", lambda: model.predict([0, np.nan, 0, 0])),
    ]
    for exception_type, pattern, action in cases:
        with pytest.raises(exception_type, match=pattern):
            action()
    assert (
        "learning_rate = 0.125"
        in kronrl.A2C(FailingEnv, learning_rate=0.125, optimizer="adam").settings
    )


@pytest.mark.parametrize("imports", ["torch, kronrl", "kronrl, torch"])
def test_kronrl_and_torch_import_in_either_order(imports):
    code = f"""
import {imports}
threads = torch.get_num_threads()
kronrl.A2C("CartPole-v1").learn(2000)
x = torch.ones(3, requires_grad=True)
(x * x).sum().backward()
assert x.grad.tolist() == [2, 2, 2] and torch.get_num_threads() == threads
"""
    run_python("-c", code)


def test_the_package_installs_the_command():
    command = Path(sys.executable).with_name("kronrl")
    assert subprocess.check_output([command, "envs"], text=True, env=os.environ).startswith("Built")
    assert subprocess.run([command, "train", "missing.toml"], capture_output=True).returncode == 1


def test_the_examples_reach_their_expected_results():
    rate, power = re.findall(r"\d\.\d\d", run_python(ROOT / "examples/own_env.py").stdout)
    assert float(rate) > 0.9 and float(power) == pytest.approx(1.5, abs=0.15)
    match = re.search(
        r"return (-\d+).*pruned (\d+)", run_python(ROOT / "examples/optuna_search.py").stdout
    )
    assert int(match[1]) > -250 and int(match[2]) > 0


def test_a_modified_environment_is_not_saved_under_the_registered_id():
    kronrl.A2C(gymnasium.make("Pendulum-v1")).save("unmodified")
    assert run_json("eval", "unmodified", "--episodes=1")["env"] == "Pendulum-v1"
    kronrl.A2C(gymnasium.make("Pendulum-v1", g=1.6)).save("modified")
    assert "is not known" in run_expecting_error("eval", "modified")
