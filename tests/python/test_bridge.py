"""Python environments: every kind of space, and every failure mode."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import (
    ENVS,
    MODES,
    read_episodes,
    read_scalars,
    run_expecting_error,
    run_expecting_success,
    run_json,
    run_program,
    spawn_program,
    wait_until,
)
from envs import ACTIONS, OBSERVATIONS
from stable_baselines3.common.monitor import load_results

QUIZ_CASES = [
    *[("Quiz", {"env__kwargs__sees": kind}) for kind in OBSERVATIONS],
    *[("Quiz", {"env__kwargs__answers": kind}) for kind in ACTIONS if kind != "discrete"],
    ("InfoMask", {}),
    ("MethodMask", {}),
]


@pytest.mark.parametrize("update", ["backprop", "coagent"])
@pytest.mark.parametrize(("name", "kwargs"), QUIZ_CASES, ids=str)
def test_general_defaults_reach_the_optimal_return_in_every_space(name, kwargs, update):
    summary = run_json("train", f"{ENVS}:{name}", "--steps=6e4", "--update", update, **kwargs)
    assert summary["mean_return"] > 4.9


@pytest.mark.parametrize("update", ["backprop", "coagent"])
@pytest.mark.parametrize("optimizer", ["rmsprop", "adam", "sgd"])
def test_every_optimizer_learns_with_nested_spaces(update, optimizer):
    mode_flags = ["--update", update, "--optimizer", optimizer]
    kwargs = "{sees='nested', answers='mixed'}"
    summary = run_json("train", f"{ENVS}:Quiz", "--steps=6e4", *mode_flags, env__kwargs=kwargs)
    assert summary["mean_return"] > 4.3


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        ("LunarLander-v3", MODES[3]),
        ("Hopper-v4", MODES[2]),
        ("envpool:Hopper-v4", MODES[1]),
        ("ale:Pong", MODES[0]),
    ],
)
def test_real_environments_train(env, mode):
    mode_flags = ["--update", mode[0], "--optimizer", mode[1], "--steps=512", "--out=run"]
    sizes = {"env__n_envs": 2, "a2c__n_steps": 64, "env__max_episode_steps": 60}
    assert run_json("train", env, *mode_flags, **sizes)["steps"] == 512
    assert 0 < max(int(length) for _, length in read_episodes("run")) <= 60
    assert read_scalars("run", "train/value_loss")[-1][0] == 512


def test_an_atari_step_is_four_frames():
    settings = {"env__kwargs": "{max_num_frames_per_episode=400, noop_max=0, use_fire_reset=false}"}
    assert "mean length 100.0" in run_expecting_success("check-env", "ale:Pong", **settings)


def test_modules_wrappers_and_info_reach_the_logs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    wrappers = "['TimeAwareObservation', {name='envs.Bonus', kwargs={amount=0.5}}]"
    settings = {"env__wrappers": wrappers, "env__info_keys": "=height", "env__kwargs__limit": 6}
    run_expecting_success(
        "train",
        "gym:envs:Counter-v0",
        "--steps=2e3",
        "--out=run",
        env__max_episode_steps=9,
        **settings,
    )
    table = load_results("run")
    assert (set(table.r), set(table.l), set(table["'=height"])) == ({9}, {6}, {2.5})
    assert 0.1 < read_scalars("run", "rollout/success_rate")[-1][1] < 0.9
    assert read_scalars("run", "rollout/info/=height")[-1][1] == 2.5


def test_mujocos_profiler_runs_only_with_a_custom_timer_and_changes_no_episode(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    for clock in "false", "true":
        wrappers = f"[{{name='envs.Profiled', kwargs={{clock={clock}}}}}]"
        run_expecting_success(
            "train",
            "Hopper-v4",
            "--steps=1e3",
            f"--out={clock}",
            env__wrappers=wrappers,
            env__info_keys="profiled",
            eval__episodes=0,
        )
    assert set(load_results("false").profiled) == {0}
    assert min(load_results("true").profiled) > 0
    assert read_episodes("false") == read_episodes("true")


def test_a_non_terminating_environment_is_truncated_in_evaluation_too():
    settings = {"env__kwargs__limit": "inf", "eval__episodes": 1}
    run_expecting_success("train", f"{ENVS}:Counter", "--steps=100", "--out=run", **settings)
    assert read_scalars("run", "eval/mean_ep_length") == [(256, 27_000)]


def list_live_workers():
    """Returns the /proc entries of `Faulty` environments' processes that are still running."""
    stat_paths = [Path("/proc", path.stem, "stat") for path in Path().glob("*.pid")]
    assert stat_paths

    def is_running(stat):
        try:
            return stat.read_text().split()[2] != "Z"
        except OSError:
            return False

    return [stat for stat in stat_paths if is_running(stat)]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raises", ["raised ValueError: injected step failure", "envs.py", "in step"]),
        ("exits", ["exited unexpectedly", "3"]),
        ("quits", ["exited unexpectedly", "4"]),
        ("crashes", ["SIGSEGV", "in step"]),
        ("hangs", ["timed out: no response within 3 s", "in step"]),
        (
            "not_a_number",
            ["returned NaN at index 0 of its observation (environment index 0, step 200)"],
        ),
        ("infinite_reward", ["returned inf as its reward (environment index 0, step 200)"]),
        ("shape", ["returned float64 (3,) as its observation"]),
    ],
)
def test_a_failing_environment_stops_the_run_and_leaves_no_process(fault, expected):
    shared_memory = set(os.listdir("/dev/shm"))
    settings = {"env__kwargs__fault": fault, "env__timeout": 3, "env__n_envs": 2}
    error = run_expecting_error("train", f"{ENVS}:Faulty", "--out=run", **settings)
    assert all(text in error for text in [f"environment `{ENVS}:Faulty`", *expected]), error
    wait_until(lambda: not list_live_workers())
    assert set(os.listdir("/dev/shm")) <= shared_memory
    # The failed run saved a checkpoint, and resuming creates new environments.
    assert run_json("resume", "run", "--steps=256")["steps"] == 256


def test_workers_exit_with_a_killed_run_even_when_blocked_in_native_code():
    process = spawn_program("train", f"{ENVS}:Faulty", env__kwargs__fault="freezes", env__n_envs=2)
    wait_until(Path("hanging").exists)
    assert list_live_workers()
    process.kill()
    process.wait()
    wait_until(lambda: not list_live_workers())


def test_an_environment_may_use_stdout_and_stdin():
    result = run_program(
        "train", f"{ENVS}:Faulty", "--steps=2e3", "--json", env__kwargs__fault="prints"
    )
    assert result.returncode == 0 and "raw stdout text" in result.stderr
    assert result.stdout.startswith("{") and "stdout text" not in result.stdout


def test_an_unsupported_space_is_rejected_by_name():
    assert "observation space at `mission`: Text" in run_expecting_error("train", f"{ENVS}:Wordy")
    assert not os.listdir()


def test_a_missing_package_error_includes_the_install_command(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare env"], check=True)
    monkeypatch.delenv("KRONRL_PYTHON", raising=False)
    monkeypatch.setenv("VIRTUAL_ENV", str(Path("bare env").absolute()))
    python = shlex.quote(str(Path("bare env/bin/python").absolute()))
    for env, package in ("LunarLander-v3", "gymnasium"), ("ale:Pong", "ale-py"):
        assert f"{python} -m pip install {package}" in run_expecting_error("train", env)

    monkeypatch.setenv("KRONRL_PYTHON", "/no/python")
    assert "/no/python cannot be started" in run_expecting_error("train", "LunarLander-v3")
    run_expecting_success("train", "CartPole-v1", "--steps=1000")


def test_files_in_the_working_directory_are_not_imported_by_accident():
    Path("gymnasium.py").write_text("raise SystemExit('shadowed')")
    assert "no violation found" in run_expecting_success("check-env", "gym:CartPole-v1")


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Faulty", {"env__kwargs__fault": "not_a_number"}, "it returned NaN"),
        ("Faulty", {"env__kwargs__fault": "out_of_bounds"}, "outside its space"),
        ("Unseeded", {}, "is not deterministic"),
    ],
)
def test_check_env_reports_a_contract_violation(name, settings, expected):
    result = run_program("check-env", f"{ENVS}:{name}", **settings)
    assert result.returncode == 1 and expected in result.stdout and "steps/s" in result.stdout
