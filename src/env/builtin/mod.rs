//! The built-in tasks. Those with Gymnasium's ids match Gymnasium step for step.

mod resident;
mod tasks;

pub use crate::kernels::{
    Acrobot, CartPole, Gridworld, MountainCar, MountainCarContinuous, Pendulum,
};

use self::resident::ResidentEnv;
use super::{Batch, Copies, Spaces, Task, TensorEnv, VecEnv};
use crate::{Result, config, kernels::Dynamics, ops::Backend};

type ResidentFactory = fn(Copies, Option<u64>, Backend) -> Result<Box<dyn TensorEnv>>;

/// A built-in task's entry in [`ALL`].
#[derive(Clone, Copy, Debug)]
pub struct Builtin {
    /// Its id.
    pub id: &'static str,
    /// What it asks for.
    pub goal: &'static str,
    /// Its time limit.
    pub time_limit: u64,
    /// Its spaces.
    pub spaces: fn() -> Spaces,
    /// Creates a batch of it, with another time limit if one is given.
    pub make: fn(Copies, Option<u64>) -> Box<dyn VecEnv>,
    /// The same, with its state on a backend.
    pub(crate) create_resident: ResidentFactory,
}

const fn create_entry<T: Task + Dynamics>(goal: &'static str) -> Builtin {
    Builtin {
        id: T::NAME,
        goal,
        time_limit: T::TIME_LIMIT,
        spaces: T::spaces,
        make: Batch::<T>::with_time_limit,
        create_resident: ResidentEnv::<T>::create,
    }
}

/// Every built-in task.
pub const ALL: &[Builtin] = &[
    create_entry::<CartPole>("balance a pole on a cart"),
    create_entry::<Acrobot>("swing a two-link chain above a line"),
    create_entry::<MountainCar>("rock a weak car out of a valley"),
    create_entry::<MountainCarContinuous>("the same, on little fuel"),
    create_entry::<Pendulum>("swing a pendulum up and hold it"),
    create_entry::<Gridworld>("cross a 10 × 10 grid"),
];

/// The built-in task with this id.
pub fn find(id: &str) -> Option<&'static Builtin> {
    ALL.iter().find(|task| task.id == id)
}

/// The built-in task that `settings` name, if it can run on the trainer's backend as they describe it.
pub(crate) fn find_resident(settings: &config::Env) -> Option<&'static Builtin> {
    let is_plain =
        settings.frame_stack <= 1 && settings.kwargs.is_empty() && settings.wrappers.is_empty();
    find(&settings.id).filter(|_| is_plain)
}
