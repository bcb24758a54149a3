"""Resuming after kills, signals, full disks and concurrent writers."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import (
    ENVS,
    MODES,
    build_command,
    read_episodes,
    read_files,
    read_scalars,
    run_expecting_error,
    run_expecting_success,
    run_json,
    spawn_program,
    wait_until,
)

CHECKPOINT = Path("run/checkpoint.safetensors")


def count_event_files():
    return len(list(Path("run").glob("events.*")))


@pytest.mark.parametrize(("update", "optimizer"), MODES)
def test_a_run_killed_at_random_ends_as_an_uninterrupted_one(update, optimizer):
    args = ["train", "CartPole-v1", "--steps=1e6", "--update", update, "--optimizer", optimizer]
    settings = {"checkpoint__every": 7000, "eval__every": 50_000, "shards": 2, "log__every": 5000}
    seconds = run_json(*args, "--out=uninterrupted", **settings)["train_seconds"]

    rng = random.Random(0)
    for kill_count in range(6):
        process = (
            spawn_program("resume", "run")
            if kill_count
            else spawn_program(*args, "--out=run", **settings)
        )
        wait_until(lambda kill_count=kill_count: count_event_files() > kill_count)
        time.sleep(rng.uniform(0, seconds / 7) if kill_count else 0)
        process.kill()
        process.wait()
    run_expecting_success("resume", "run")

    expected, actual = read_files("uninterrupted"), read_files("run")
    for name in "policy.safetensors", "best.safetensors":
        assert actual[name] == expected[name]
    assert not [name for name in actual if name.startswith(".")]
    assert read_episodes("run") == read_episodes("uninterrupted")
    for tag in "rollout/ep_rew_mean", "train/value_loss", "eval/mean_reward":
        assert read_scalars("run", tag) == read_scalars("uninterrupted", tag)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("env", ["CartPole-v1", "gym:CartPole-v1"])
def test_a_signal_saves_and_flushes_first(stop_signal, env):
    process = spawn_program("train", env, "--steps=1e9", "--out=run", log__every=1000)
    wait_until(lambda: count_event_files() and read_episodes("run"))
    assert "another process is writing" in run_expecting_error("resume", "run")
    process.send_signal(stop_signal)
    assert process.wait(60) == 128 + stop_signal

    last_step, before = read_scalars("run", "time/fps")[-1][0], read_episodes("run")
    assert "already at step" in run_expecting_error("resume", "run", "--steps=1")
    assert run_json("resume", "run", f"--steps={last_step + 1280}")["steps"] == last_step + 1280
    assert read_episodes("run")[: len(before)] == before
    steps = [step for step, _ in read_scalars("run", "time/fps")]
    assert last_step in steps and steps == sorted(set(steps))


def test_extending_a_run_rescales_its_schedule_and_resuming_a_finished_run_is_a_no_op():
    schedule_only = {"log__every": 128, "a2c__advantage_decay": 0}
    run_expecting_success("train", "CartPole-v1", "--steps=12800", "--out=run", **schedule_only)
    policy = read_files("run")["policy.safetensors"]
    assert run_json("resume", "run")["steps"] == 12_800
    assert read_files("run")["policy.safetensors"] == policy

    run_expecting_success("resume", "run", "--steps=25600", "--device=cpu-libtorch")
    assert dict(read_scalars("run", "kfac/policy/kl_budget"))[12_928] == pytest.approx(0.005 / 2)
    assert "total_timesteps = 25600" in Path("run/config.toml").read_text()


def test_intervals_fire_when_crossed():
    settings = {"eval__every": 1000, "log__every": 1500}
    run_expecting_success("train", "CartPole-v1", "--steps=3300", "--out=run", **settings)
    assert [step for step, _ in read_scalars("run", "eval/mean_reward")] == [1024, 2048, 3072, 3328]
    assert [step for step, _ in read_scalars("run", "time/fps")] == [1536, 3072, 3328]


def test_a_full_disk_is_an_error_without_data_loss():
    run_expecting_success("train", "CartPole-v1", "--steps=5000", "--out=run")
    shutil.copytree("run", "reference")
    before = CHECKPOINT.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    resume = build_command("resume", "run", "--steps=2e4")
    result = subprocess.run(resume, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 1 and f"cannot write {CHECKPOINT}" in result.stderr
    assert CHECKPOINT.read_bytes() == before

    run_expecting_success("resume", "run")
    run_expecting_success("resume", "reference", "--steps=2e4")
    assert read_files("run")["policy.safetensors"] == read_files("reference")["policy.safetensors"]
    assert read_episodes("run") == read_episodes("reference")


def test_a_read_only_directory_is_an_error_without_data_loss():
    run_expecting_success("train", "CartPole-v1", "--steps=1000", "--out=run")
    before = read_files("run")
    Path("run").chmod(0o555)
    # Root bypasses file permissions unless this capability is dropped.
    drop_capability = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    for args in ["resume", "run", "--steps=2000"], ["train", "CartPole-v1", "--out=run/inner"]:
        result = subprocess.run(
            drop_capability + build_command(*args), capture_output=True, text=True
        )
        assert result.returncode == 1 and "Permission denied" in result.stderr
    Path("run").chmod(0o755)
    assert read_files("run") == before


def test_a_run_that_cannot_be_resumed_is_not_modified():
    run_expecting_success("train", "CartPole-v1", "--steps=1000", "--out=run")
    settings, checkpoint_bytes = Path("run/config.toml"), CHECKPOINT.read_bytes()

    def resume_expecting_error():
        before = read_files("run")
        error = run_expecting_error("resume", "run", "--steps=5000")
        assert read_files("run") == before
        return error

    CHECKPOINT.write_bytes(checkpoint_bytes[:-100])
    assert "truncated" in resume_expecting_error()
    CHECKPOINT.unlink()
    assert "is missing" in resume_expecting_error()
    CHECKPOINT.write_bytes(checkpoint_bytes)
    settings.write_text(settings.read_text().replace("gamma = 0.99", "gamma = 0.5"))
    assert "`a2c.gamma` is 0.5" in resume_expecting_error()


def test_a_run_stops_at_its_target_and_keeps_its_best_policy():
    summary = run_json("train", "CartPole-v1", "--out=run", eval__target_return=450)
    assert summary["outcome"] == "reached_target" and summary["steps"] < 100_000
    assert run_json("resume", "run")["steps"] == summary["steps"]
    best = max(score for _, score in read_scalars("run", "eval/mean_reward"))
    evaluation = run_json("eval", "run/best.safetensors", "--episodes=5")
    assert evaluation["mean_return"] == pytest.approx(best)


def test_fine_tuning_starts_from_the_policy():
    run_expecting_success("train", "CartPole-v1", "--steps=6e4", "--out=run")
    tuned = run_json("train", "gym:CartPole-v1", "--init=run", "--steps=4000", "--update=coagent")
    assert tuned["mean_return"] > 200
    assert "whose spaces differ" in run_expecting_error("train", "Acrobot-v1", "--init=run")
    assert "policy.net_arch" in run_expecting_error(
        "train", "CartPole-v1", "--init=run", policy__net_arch=8
    )


def test_seeds_that_were_stopped_or_never_started_all_resume():
    args = ["train", "CartPole-v1", "--steps=4e5", "--threads=2"]
    process = spawn_program(*args, "--seeds=1..4", "--out=many")
    wait_until(lambda: list(Path("many").glob("*/events.*")))
    process.terminate()
    process.wait(60)
    assert [run["steps"] for run in run_json("resume", "many")["runs"]] == [400_000] * 4
    run_expecting_success(*args, "--seed=4", "--out=one")
    assert (
        read_files("many/seed-4")["policy.safetensors"] == read_files("one")["policy.safetensors"]
    )


def test_a_policy_file_never_executes_the_code_that_it_refers_to():
    Path("user_env.py").write_text(
        "import gymnasium, pathlib\n"
        "pathlib.Path('ran').touch()\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "class Wrap(gymnasium.Wrapper): pass\n"
    )
    cases = [
        ("gym:user_env.py:make", {}, "gym:user_env.py:make"),
        ("user_env:CartPole-v1", {}, "user_env:CartPole-v1"),
        ("gym:CartPole-v1", {"env__wrappers": "user_env.py:Wrap"}, "run/config.toml"),
    ]
    for env, settings, trusted_env in cases:
        shutil.rmtree("run", ignore_errors=True)
        run_expecting_success("train", env, "--steps=500", "--out=run", **settings)
        Path("ran").unlink()
        assert f"add: --env {trusted_env}" in run_expecting_error("eval", "run/policy.safetensors")
        run_expecting_success("export", "run/policy.safetensors", "--onnx=policy.onnx")
        run_expecting_success(
            "train", "CartPole-v1", "--steps=500", "--init=run/policy.safetensors"
        )
        assert not Path("ran").exists()
        run_expecting_success(
            "eval", "run/policy.safetensors", "--episodes=1", "--env", trusted_env
        )
        assert Path("ran").exists()


def test_a_python_run_resumes_with_new_episodes():
    run_expecting_success("train", f"{ENVS}:Quiz", "--steps=3e4", "--out=run")
    assert run_json("resume", "run", "--steps=30500")["mean_return"] > 4.8
    assert {length for _, length in read_episodes("run")} == {"5"}
