//! Vectorizes a single simple environment as a [`VecEnv`].

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::env::{Copies, Frame, Spaces, Step, Stroke, VecEnv};
use crate::{
    Error, Result,
    random::{Purpose, Stream},
};

/// The state of one episode of a simple environment: one with no images and no masks.
///
/// [`Batch`] adds vectorization, resets, the time limit and checkpoints.
pub trait Task: Send + Serialize + DeserializeOwned + 'static {
    /// The environment's id.
    const NAME: &'static str;
    /// Episodes are truncated after this many steps.
    const TIME_LIMIT: u64;

    /// The observation and action spaces.
    fn spaces() -> Spaces;
    /// Samples an initial state.
    fn start(rng: &mut Stream) -> Self;
    /// Applies `action`, and returns the reward and whether the episode terminated.
    fn step(&mut self, action: &[f32], rng: &mut Stream) -> (f64, bool);
    /// Writes the observation.
    fn observe(&self, out: &mut [f32]);
    /// The strokes that render the state. Empty if rendering is unsupported.
    fn draw(&self) -> Vec<Stroke> {
        Vec::new()
    }
}

#[derive(Serialize, Deserialize)]
struct TaskState<T> {
    task: T,
    #[serde(rename = "steps")]
    step_count: u64,
    #[serde(rename = "random")]
    rng: Stream,
}

impl<T: Task> TaskState<T> {
    fn reset(&mut self) {
        (self.task, self.step_count) = (T::start(&mut self.rng), 0);
    }
}

/// Instances of a [`Task`], stepped sequentially.
pub struct Batch<T> {
    states: Vec<TaskState<T>>,
    spaces: Spaces,
    time_limit: u64,
}

impl<T: Task> Batch<T> {
    /// Creates the environments with [`Task::TIME_LIMIT`]. It can be passed to a trainer as the
    /// factory.
    pub fn make(copies: Copies) -> Result<Box<dyn VecEnv>> {
        Ok(Self::with_time_limit(copies, None))
    }

    /// Creates the environments. `time_limit` overrides [`Task::TIME_LIMIT`].
    pub fn with_time_limit(copies: Copies, time_limit: Option<u64>) -> Box<dyn VecEnv> {
        let create_state = |mut rng| TaskState { task: T::start(&mut rng), step_count: 0, rng };
        Box::new(Self {
            states: copies.streams(Purpose::Env).into_iter().map(create_state).collect(),
            spaces: T::spaces(),
            time_limit: time_limit.unwrap_or(T::TIME_LIMIT),
        })
    }
}

impl<T: Task> VecEnv for Batch<T> {
    fn name(&self) -> &str {
        T::NAME
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        let rows = out.observations.values.chunks_exact_mut(self.spaces.flat_observation_size());
        for (task_state, row) in self.states.iter_mut().zip(rows) {
            task_state.reset();
            task_state.task.observe(row);
        }
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        let width = self.spaces.flat_observation_size();
        let actions = actions.chunks_exact(actions.len() / self.states.len());
        for (env_index, (task_state, action)) in self.states.iter_mut().zip(actions).enumerate() {
            let row = env_index * width..(env_index + 1) * width;
            (out.rewards[env_index], out.terminated[env_index]) =
                task_state.task.step(action, &mut task_state.rng);
            task_state.step_count += 1;
            out.truncated[env_index] = task_state.step_count >= self.time_limit;
            if out.is_done(env_index) {
                task_state.task.observe(&mut out.final_observations.values[row.clone()]);
                task_state.reset();
            }
            task_state.task.observe(&mut out.observations.values[row]);
        }
        Ok(())
    }

    fn render(&mut self) -> Result<Frame> {
        match &self.states[0].task.draw()[..] {
            [] => Err(Error::env(T::NAME, "cannot be rendered")),
            strokes => Ok(Frame::from_strokes(strokes)),
        }
    }

    fn save(&self) -> Option<serde_json::Value> {
        serde_json::to_value(&self.states).ok()
    }

    fn restore(&mut self, state: serde_json::Value) -> Result<()> {
        let states = serde_json::from_value::<Vec<_>>(state)
            .ok()
            .filter(|saved| saved.len() == self.states.len());
        self.states =
            states.ok_or_else(|| Error::env(T::NAME, "does not match its saved state"))?;
        Ok(())
    }
}
