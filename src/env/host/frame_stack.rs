//! Frame stacking: each observation component contains its last `depth` values, oldest first.
//!
//! An episode starts with its first observation repeated. Images stack along their channels, and
//! other components along a new first dimension.

use crate::env::{Frame, ObservationKind, Observations, Spaces, Step, VecEnv};
use crate::{Error, Result};

struct FrameStack {
    env: Box<dyn VecEnv>,
    spaces: Spaces,
    depth: usize,
    /// The wrapped environment's step result, and the current stacks.
    inner_step: Step,
    stacks: Observations,
}

/// Wraps `env`, which has `env_count` environments, to stack its last `depth` observations.
pub fn wrap_frame_stack(
    env: Box<dyn VecEnv>,
    depth: usize,
    env_count: usize,
) -> Result<Box<dyn VecEnv>> {
    if depth <= 1 {
        return Ok(env);
    }
    let mut spaces = env.spaces().clone();
    for component in &mut spaces.observation {
        match (&mut component.kind, &mut component.shape[..]) {
            (ObservationKind::Image { channels_first: true, .. }, [channels, _, _])
            | (ObservationKind::Image { channels_first: false, .. }, [_, _, channels]) => {
                *channels *= depth
            }
            (kind, _) => {
                if let ObservationKind::Discrete(ranges) = kind {
                    *ranges = ranges.repeat(depth);
                }
                component.shape.insert(0, depth);
            }
        }
    }
    spaces.validate()?;
    let (inner_step, stacks) =
        (Step::new(env.spaces(), env_count), Observations::zeros(&spaces, env_count));
    Ok(Box::new(FrameStack { env, spaces, depth, inner_step, stacks }))
}

impl FrameStack {
    /// Appends observation `env_index` of `source` to its stack in `stacks_out`. At the start of an
    /// episode, fills the stack with it.
    fn push_observation(
        &self,
        stacks_out: &mut Observations,
        source: &Observations,
        env_index: usize,
        is_episode_start: bool,
    ) {
        let spaces = self.env.spaces();
        let mut start = env_index * spaces.flat_observation_size();
        for size in spaces.flat_components().map(|component| component.size()) {
            push_frame(
                &mut stacks_out.values[start * self.depth..][..size * self.depth],
                &source.values[start..][..size],
                is_episode_start,
            );
            start += size;
        }
        for ((component, shape), (stacks_out, source)) in
            spaces.images().zip(stacks_out.images.iter_mut().zip(&source.images))
        {
            let (size, is_planar) = (
                shape.size(),
                matches!(component.kind, ObservationKind::Image { channels_first: true, .. }),
            );
            let chunk_size = if is_planar { size } else { shape.channels };
            let stacks = stacks_out[env_index * size * self.depth..][..size * self.depth]
                .chunks_exact_mut(chunk_size * self.depth);
            stacks
                .zip(source[env_index * size..].chunks_exact(chunk_size))
                .for_each(|(stack, newest)| push_frame(stack, newest, is_episode_start));
        }
    }

    /// Writes the stacked observations and the masks of `inner_step` to `out`.
    fn write_stacked_observations(&mut self, out: &mut Step, is_reset: bool) {
        out.observations.clone_from(&self.stacks);
        for env_index in 0..self.inner_step.env_count() {
            if !is_reset && self.inner_step.needs_bootstrap(env_index) {
                out.final_observations.set(&self.stacks, env_index, self.inner_step.env_count());
                self.push_observation(
                    &mut out.final_observations,
                    &self.inner_step.final_observations,
                    env_index,
                    false,
                );
            }
            self.push_observation(
                &mut out.observations,
                &self.inner_step.observations,
                env_index,
                is_reset
                    || self.inner_step.is_done(env_index)
                    || self.inner_step.is_autoreset_step[env_index],
            );
        }
        self.stacks.clone_from(&out.observations);
        out.masks.clone_from(&self.inner_step.masks);
    }
}

fn push_frame<T: Copy>(stack: &mut [T], newest: &[T], is_episode_start: bool) {
    if is_episode_start {
        stack.chunks_exact_mut(newest.len()).for_each(|frame| frame.copy_from_slice(newest));
    } else {
        let retained_len = stack.len() - newest.len();
        stack.copy_within(newest.len().., 0);
        stack[retained_len..].copy_from_slice(newest);
    }
}

impl VecEnv for FrameStack {
    fn name(&self) -> &str {
        self.env.name()
    }

    fn spaces(&self) -> &Spaces {
        &self.spaces
    }

    fn reset(&mut self, out: &mut Step) -> Result<()> {
        self.env.reset(&mut self.inner_step)?;
        self.write_stacked_observations(out, true);
        Ok(())
    }

    fn step(&mut self, actions: &[f32], out: &mut Step) -> Result<()> {
        self.inner_step.clear_flags();
        self.env.step(actions, &mut self.inner_step)?;
        self.write_stacked_observations(out, false);
        let Step {
            rewards,
            terminated,
            truncated,
            life_lost,
            is_autoreset_step,
            info,
            contract_violations,
            ..
        } = &self.inner_step;
        out.rewards.clone_from(rewards);
        out.terminated.clone_from(terminated);
        out.truncated.clone_from(truncated);
        out.life_lost.clone_from(life_lost);
        out.is_autoreset_step.clone_from(is_autoreset_step);
        out.info.clone_from(info);
        out.contract_violations.clone_from(contract_violations);
        Ok(())
    }

    fn save(&self) -> Option<serde_json::Value> {
        serde_json::to_value((self.env.save()?, &self.stacks)).ok()
    }

    fn restore(&mut self, state: serde_json::Value) -> Result<()> {
        let saved = serde_json::from_value::<(_, Observations)>(state)
            .ok()
            .filter(|(_, stacks)| stacks.has_same_size(&self.stacks));
        let (inner_state, stacks) =
            saved.ok_or_else(|| Error::env(self.name(), "does not match its saved state"))?;
        self.stacks = stacks;
        self.env.restore(inner_state)
    }

    fn render(&mut self) -> Result<Frame> {
        self.env.render()
    }
}
