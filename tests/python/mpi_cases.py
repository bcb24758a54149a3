"""Training over MPI, on shared memory only. `make test-mpi` builds the required program."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    ENVS,
    MODES,
    build_command,
    read_episodes,
    read_files,
    read_scalars,
    run_expecting_success,
    wait_until,
)
from safetensors.numpy import load_file

MPI_LAUNCHER = (
    "mpirun --oversubscribe --mca btl self,vader --mca pml ob1 --mca oob_tcp_if_include lo"
)
MPI_LAUNCHER += " --allow-run-as-root" if os.geteuid() == 0 else ""


def spawn_mpi_job(rank_count, *args, **settings):
    command = [*MPI_LAUNCHER.split(), "-n", str(rank_count), *build_command(*args, **settings)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_mpi_job(rank_count, *args, **settings):
    job = spawn_mpi_job(rank_count, *args, **settings)
    output, _ = job.communicate(timeout=120)
    assert job.returncode == 0, output
    return output


@pytest.mark.parametrize(("update", "optimizer"), MODES)
def test_two_ranks_match_one_process(update, optimizer):
    args = ["train", "Pendulum-v1", "--steps=1500", "--update", update, "--optimizer", optimizer]
    settings = {"shards": 4, "env__max_episode_steps": 50, "a2c__n_steps": 128}
    settings["critic__replays"] = 1
    run_expecting_success(*args, "--out=one", **settings)
    assert run_mpi_job(2, *args, "--out=two", "--json", **settings).count('"steps":1536') == 1

    expected, actual = load_file("one/policy.safetensors"), load_file("two/policy.safetensors")
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5)
    np.testing.assert_allclose(
        np.float64(read_episodes("two")), np.float64(read_episodes("one")), rtol=1e-4
    )


def test_a_killed_rank_terminates_the_job_and_resume_continues_it():
    args = ["train", "CartPole-v1", "--steps=6e5"]
    settings = {"checkpoint__every": 20_000, "critic__replays": 1}
    run_mpi_job(2, *args, "--out=uninterrupted", **settings)
    job = spawn_mpi_job(2, *args, "--out=run", **settings)
    wait_until(Path("run/checkpoint.safetensors").exists)
    rank_pids = subprocess.check_output(["pgrep", "-P", str(job.pid)], text=True).split()
    os.kill(int(rank_pids[-1]), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode != 0

    run_mpi_job(2, "resume", "run")
    assert (
        read_files("run")["policy.safetensors"] == read_files("uninterrupted")["policy.safetensors"]
    )
    assert read_episodes("run") == read_episodes("uninterrupted")
    assert read_scalars("run", "rollout/ep_rew_mean") == read_scalars(
        "uninterrupted", "rollout/ep_rew_mean"
    )
    # One process can resume all the shards.
    run_expecting_success("resume", "run", "--steps=6.1e5")


def test_an_error_on_any_rank_terminates_the_job():
    for args, expected in [
        ([f"{ENVS}:Faulty", "--set=env.kwargs.fault=raises"], "injected step failure"),
        (["CartPole-v1", "--set=env.n_envs=1"], "2 ranks need at least as many"),
        (["CartPole-v1", "--out=/proc/run"], "cannot create"),
    ]:
        job = spawn_mpi_job(2, "train", *args)
        output, _ = job.communicate(timeout=60)
        assert job.returncode != 0 and expected in output
