//! The tuned settings in `configs/`, compiled in.

use super::Env;

macro_rules! presets {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../../configs/", $name, ".toml")))),+]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "LunarLander-v3",
    "HalfCheetah-v4",
    "Hopper-v4",
    "Walker2d-v4",
    "Ant-v4",
];

const ATARI_PRESET: &str = include_str!("../../configs/atari.toml");
/// Every other EnvPool task with the suffix `-v5` is an Atari game.
const MUJOCO_TASKS: [&str; 11] = [
    "Ant",
    "HalfCheetah",
    "Hopper",
    "Humanoid",
    "HumanoidStandup",
    "InvertedDoublePendulum",
    "InvertedPendulum",
    "Pusher",
    "Reacher",
    "Swimmer",
    "Walker2d",
];

/// The preset for an environment, from any source. MuJoCo's v5 tasks use the v4 presets.
pub(super) fn find_preset(env: &Env) -> Option<&'static str> {
    let (source, task) = env.python_task();
    let task = match task.strip_suffix("-v5") {
        _ if source == "ale" => return Some(ATARI_PRESET),
        Some(name) if MUJOCO_TASKS.contains(&name) => &format!("{name}-v4"),
        Some(_) if source == "envpool" => return Some(ATARI_PRESET),
        _ => task,
    };
    PRESETS.iter().find(|(name, _)| *name == task).map(|(_, text)| *text)
}
