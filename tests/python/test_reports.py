"""Evaluation, export, comparison and the studies."""

import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import envs
import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import ENVS, ROOT, run_expecting_error, run_expecting_success, run_json
from PIL import Image


def export_onnx(run_directory):
    run_expecting_success("export", run_directory, "--onnx=policy.onnx")
    onnx.checker.check_model("policy.onnx", full_check=True)
    return onnxruntime.InferenceSession("policy.onnx")


def flatten_observation(name, value):
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            k: v
            for key, child in items
            for k, v in flatten_observation(f"{name}.{key}", child).items()
        }
    return {name: value}


def unflatten_action(name, space, outputs):
    if isinstance(space, gymnasium.spaces.Dict):
        return {
            key: unflatten_action(f"{name}.{key}", child, outputs) for key, child in space.items()
        }
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(
            unflatten_action(f"{name}.{i}", child, outputs) for i, child in enumerate(space)
        )
    return outputs[name][0, ...].astype(space.dtype)


def run_episodes(session, env, episode_count):
    """Runs an exported policy in a Gymnasium environment, and returns the episode returns."""
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(uint8)": np.uint8}
    names, returns = [output.name for output in session.get_outputs()], np.zeros(episode_count)
    for episode in range(episode_count):
        (observation, info), done = env.reset(seed=episode), False
        while not done:
            inputs = flatten_observation("observation", observation) | info
            feed = {
                model_input.name: np.array(
                    [inputs[model_input.name]], types.get(model_input.type, bool)
                )
                for model_input in session.get_inputs()
            }
            outputs = dict(zip(names, session.run(None, feed), strict=True))
            action = unflatten_action("action", env.action_space, outputs)
            assert env.action_space.contains(action)
            observation, reward, terminated, truncated, info = env.step(action)
            returns[episode] += reward
            done = terminated or truncated
    return returns


def test_an_exported_pendulum_policy_scores_in_gymnasium_as_it_does_in_eval():
    run_expecting_success("train", "Pendulum-v1", "--out=run")
    evaluated = run_json("eval", "run", "--deterministic", "--episodes=5000")
    exported = run_episodes(export_onnx("run"), gymnasium.make("Pendulum-v1"), 300)
    assert (
        evaluated["interval"][0] < evaluated["mean_return"] < evaluated["interval"][1]
        and exported.mean() > -200
    )
    assert abs(exported.mean() - evaluated["mean_return"]) < 3 * exported.std() / 300**0.5


GRAPH = """[
    {name='eye', inputs=['observation.view'], layers=[8], size=4},
    {name='vote', inputs=['observation.pair'], distribution='softmax', size=2, temperature=2},
    {name='left', inputs=['eye'], output='action.gear'},
    {name='right', inputs=['vote', 'observation.pair[1]'], output='action.rest'}]"""


@pytest.mark.parametrize(
    ("name", "sees", "answers", "settings"),
    [
        ("Quiz", "channels_first", "box", {"policy__conv": "[[4,3,2],[5,2,1]]"}),
        ("Quiz", "grey", "box", {"backprop__shared_trunk": True, "policy__activation": "relu"}),
        ("Quiz", "multi_discrete", "box", {"update": "coagent", "coagent__units": "bernoulli"}),
        ("Quiz", "badly_scaled", "multi_discrete", {}),
        ("Quiz", "nested", "mixed", {"update": "coagent"}),
        ("Quiz", "nested", "mixed", {"update": "coagent", "coagent__modules": GRAPH}),
        ("InfoMask", "scalar", "discrete", {}),
    ],
)
def test_every_kind_of_policy_exports_the_same_actions(name, sees, answers, settings):
    # With four observations, a deterministic policy has few possible returns, and those of a barely
    # trained policy change if any action does.
    kwargs = f"{{sees='{sees}', answers='{answers}'}}"
    run_expecting_success(
        "train", f"{ENVS}:{name}", "--steps=1500", "--out=run", env__kwargs=kwargs, **settings
    )
    evaluated = np.array(run_json("eval", "run", "--deterministic", "--episodes=40")["returns"])
    exported = run_episodes(export_onnx("run"), getattr(envs, name)(sees, answers), 3000)
    assert np.abs(evaluated[:, None] - exported).min(1).max() < 1e-4


@pytest.mark.parametrize("env", ["MountainCar-v0", "gym:CartPole-v1"])
def test_eval_records_a_gif_from_only_a_policy_file(env):
    run_expecting_success("train", env, "--steps=500", "--out=run")
    shutil.move("run/policy.safetensors", "alone.safetensors")
    shutil.rmtree("run")
    summary = run_json("eval", "alone.safetensors", "--episodes=1", "--gif=episode.gif")
    with Image.open("episode.gif") as gif:
        assert gif.n_frames == summary["mean_length"]
        first_frame = gif.convert("RGB").tobytes()
        gif.seek(gif.n_frames - 1)
        assert gif.convert("RGB").tobytes() != first_frame
    assert "has other spaces" in run_expecting_error(
        "eval", "alone.safetensors", "--env=Pendulum-v1"
    )


def test_compare_groups_runs_by_differing_settings():
    args = ["train", "CartPole-v1", "--steps=1e4", "--seeds=1..5"]
    fast_summary = run_json(*args, "--out=fast")
    run_json(*args, "--out=slow", "--optimizer=sgd", sgd__learning_rate=1e-6)
    comparison = run_json("compare", "slow", "fast", "fast/seed-1", "--plot=curves.png")

    assert [group["label"] for group in comparison["groups"]] == ["optimizer=sgd", "optimizer=kfac"]
    scores = sorted(run["mean_return"] for run in fast_summary["runs"])
    iqm = comparison["groups"][1]["iqm"]
    assert iqm["value"] == pytest.approx(np.mean(scores[1:4]))
    assert scores[0] - 1e-3 <= iqm["interval"][0] < iqm["interval"][1] <= scores[-1] + 1e-3
    (pair,) = comparison["improvements"]
    assert (pair["group"], pair["over"], pair["probability"]["value"]) == (1, 0, 1)
    slow, fast = comparison["groups"]
    assert fast["curve"][-1] == pytest.approx([fast["steps"], iqm["value"]])
    matched = [steps for steps, score in fast["curve"] if score >= slow["iqm"]["value"]]
    assert pair["steps_to_match"] == matched[0] < fast["steps"] / 2
    with Image.open("curves.png") as image:
        assert image.width > 1000
    assert "must end in .svg or .png" in run_expecting_error("compare", "fast", "--plot=curves.pdf")


def test_user_text_is_escaped_in_an_svg_plot():
    name = "<b>&a.py"
    Path(name).write_text((ROOT / "tests/python/envs.py").read_text())
    run_expecting_success("train", f"gym:{name}:Counter", "--steps=500", "--out=run")
    assert "Counter" in run_expecting_success("compare", "run", "--plot=curves.svg")
    assert f"gym:{name}:Counter" in "".join(ET.parse("curves.svg").getroot().itertext())


def test_the_studies_report_and_plot():
    table = run_json("study", "gridworld", "--lifetimes=50")
    assert list(table) == ["vac", "vcn", "nac", "ncn"]
    assert all(-40 < row["mean_return"] < -18 and row["outliers"] < 3 for row in table.values())
    assert all(row["standard_error"] > 0 for row in table.values())
    assert table != run_json("study", "gridworld", "--lifetimes=50", "--seed=1")
    assert "VCN, ε = 0.2" in run_expecting_success(
        "study", "variance", "--lifetimes=4", "--plot=figure.svg"
    )
    assert "(b) VCN" in Path("figure.svg").read_text()
