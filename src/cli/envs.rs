//! `kronrl envs`

use super::output::{format_table, print_result};
use crate::{
    Result,
    env::{builtin, find_interpreter},
};

pub fn run() -> Result<()> {
    let mut rows =
        vec![["id", "observation", "action", "time limit", "goal"].map(String::from).into()];
    for task in builtin::ALL {
        let (observation, action) = (task.spaces)().describe();
        rows.push(vec![
            task.id.into(),
            observation,
            action,
            task.time_limit.to_string(),
            task.goal.into(),
        ]);
    }
    let sources = [
        ["ID, gym:ID", "any other Gymnasium id, such as LunarLander-v3"],
        ["gym:module:ID", "an id that importing the module registers, or a class in it"],
        ["gym:path/file.py:Name", "a class or function in a file"],
        ["envpool:ID", "an EnvPool task, such as envpool:HalfCheetah-v4"],
        ["ale:Game", "an Atari game with the standard preprocessing, such as ale:Pong"],
    ];
    let sources = format_table(&sources.map(|row| row.map(String::from).into()));
    print_result(format!(
        "Built in:\n{}\n\nThrough {}:\n{sources}",
        format_table(&rows),
        find_interpreter().display()
    ))
}
