"""Training from the command line, and the files that it writes to a run directory."""

import os
import pty
import shlex
import subprocess
from pathlib import Path

import pytest
import tomllib
from conftest import (
    build_command,
    load_events,
    read_files,
    read_scalars,
    run_expecting_error,
    run_expecting_success,
    run_json,
    run_program,
    spawn_program,
)
from stable_baselines3.common.monitor import load_results
from tensorboard.plugins.hparams import metadata


def test_tensorboard_and_sb3_read_a_run():
    summary = run_json("train", "Pendulum-v1", "--update=coagent", "--steps=2e4", "--out=run")
    assert summary["steps"] == 20_224 and summary["run_dir"] == "run"
    assert summary["steps_per_second"] == pytest.approx(20_224 / summary["train_seconds"])

    log = load_events("run")
    tags = """rollout/ep_rew_mean rollout/ep_len_mean time/fps train/policy_loss train/value_loss
        train/entropy_loss train/explained_variance eval/mean_reward time/collect_seconds
        time/optimizer_seconds kfac/policy/kl kfac/critic.hidden1/input_eigenvalue
        kfac/failed_inversions coagent/policy.hidden0/gradient_rms""".split()  # noqa: SIM905
    assert all(log.Scalars(tag)[-1].step == 20_224 for tag in tags)
    assert log.Scalars(tags[0])[-1].value == pytest.approx(summary["mean_return"])
    text = log.Tensors("config")[0].tensor_proto.string_val[0].decode()
    assert tomllib.loads(text) == tomllib.loads(Path("run/config.toml").read_text())
    (content,) = log.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["update"].string_value == "coagent" and hparams["env.n_envs"].number_value == 4

    table = load_results("run")
    assert len(table) == 100 and set(table.l) == {200}
    assert table.r.mean() == pytest.approx(summary["mean_return"])


def test_a_run_of_one_update_logs_one_point():
    summary = run_json("train", "Pendulum-v1", "--steps=1")
    assert summary["mean_return"] is None and summary["run_dir"].startswith("runs/Pendulum-v1_")
    assert [step for step, _ in read_scalars(summary["run_dir"], "train/value_loss")] == [256]
    assert run_json("train", "Pendulum-v1", "--steps=1")["run_dir"] != summary["run_dir"]


def test_saved_settings_reproduce_the_run_and_allow_another_update_and_optimizer():
    run_expecting_success(
        "train", "CartPole-v1", "--steps=3e4", "--out=a", "--threads=1", env__n_envs=128
    )
    run_expecting_success("train", "a/config.toml", "--out=b", "--threads=4", eval__every=1)
    assert read_files("a")["policy.safetensors"] == read_files("b")["policy.safetensors"]
    run_expecting_success(
        "train", "a/config.toml", "--out=c", "--update=coagent", "--optimizer=adam"
    )
    assert read_files("a")["policy.safetensors"] != read_files("c")["policy.safetensors"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["CartPol-v1"], "did you mean `CartPole-v1`"),
        (["missing.toml"], "cannot read missing.toml"),
        (["CartPole-v1", "--set=a2c.gama=1"], "did you mean `a2c.gamma`"),
        (["CartPole-v1", "--steps=-5"], "`total_timesteps` must be an integer"),
        (["CartPole-v1", "--optimizer=kfca"], "a similar value exists: 'kfac'"),
        (["CartPole-v1", "--device=cuda:99"], "cannot use CUDA device 99"),
        (["CartPole-v1", "--set=policy.net_arch=1e6,1e6"], "GB of memory"),
        (["CartPole-v1", "--set=backprop.log_std_init=0"], "without continuous actions"),
        (["CartPole-v1", "--set=env.kwargs.a=1"], "use `gym:CartPole-v1`"),
        (["CartPole-v1", "--init=missing"], "cannot read missing"),
        (["CartPole-v1", "--seeds=5..2"], "ranges in ascending order"),
    ],
)
def test_invalid_input_is_named_and_creates_no_directory(args, expected):
    assert expected in run_expecting_error("train", *args)
    assert not os.listdir()


def test_an_existing_run_is_never_overwritten():
    run_expecting_success("train", "CartPole-v1", "--steps=1000", "--out=run")
    before = read_files("run")
    assert "already holds a run" in run_expecting_error("train", "CartPole-v1", "--out=run")
    assert "would be overwritten" in run_expecting_error(
        "export", "run", "--onnx=run/policy.safetensors"
    )
    assert read_files("run") == before


def test_the_printed_command_quotes_a_directory_name_with_shell_metacharacters():
    name = "my run; $(touch x) 'a'"
    last_line = run_expecting_success(
        "train", "CartPole-v1", "--steps=1000", "--out", name
    ).splitlines()[-1]
    assert shlex.split(last_line.split(": ", 1)[1]) == ["tensorboard", "--logdir", name]


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere():
    lines = run_program("train", "CartPole-v1").stderr
    assert "200k/200k steps, return" in lines and "\x1b" not in lines

    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        build_command("train", "CartPole-v1"), stderr=terminal, env=environment, check=True
    )
    terminal_output = os.read(reader, 1 << 16).decode(errors="replace")
    assert "█" in terminal_output and "steps/s" in terminal_output and "left" in terminal_output


def test_config_envs_and_completions_print_their_documented_output():
    text = run_expecting_success("config", "Pendulum-v1", "--optimizer=adam")
    assert (
        tomllib.loads(text)["optimizer"] == "adam"
        and "# The discount factor.\ngamma = 0.97" in text
    )
    assert "did you mean `Pendulum-v1`" in run_expecting_error("config", "Pendulm-v1")
    assert "MountainCarContinuous-v0" in run_expecting_success("envs")
    subprocess.run(
        ["bash", "-n"], input=run_expecting_success("completions", "bash"), text=True, check=True
    )


def test_memory_is_constant_over_100_000_updates():
    def measure_peak_kilobytes(updates):
        steps = f"--steps={updates * 16}"
        process = spawn_program("train", "CartPole-v1", steps, a2c__n_steps=4, policy__net_arch=16)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        assert status == 0
        return usage.ru_maxrss

    assert measure_peak_kilobytes(110_000) < measure_peak_kilobytes(10_000) + 2000


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_build_without_mpi_fails_as_one_of_several_ranks(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    assert "--features mpi" in run_expecting_error("train", "CartPole-v1")
    assert not os.listdir()


def test_a_libtorch_mismatch_names_both_versions(monkeypatch):
    Path("other.c").write_text("long aoti_torch_abi_version(void) { return 0x0209L << 48; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "other.so", "other.c"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(Path("other.so").absolute()))
    assert "built for LibTorch 2.11, but LibTorch 2.9 was loaded" in run_expecting_error(
        "train", "CartPole-v1"
    )
