//! The dynamics of the built-in tasks, and their step with a time limit and a reset.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::{Element, Generator, Input, Output, PI, Transition};

pub const MAX_NOISE_COUNT: usize = 4;
const MAX_OBSERVATION_SIZE: usize = 6;

pub struct StepOutcome {
    pub reward: f64,
    pub is_terminated: bool,
}

/// A task with one action value, whose only randomness is its initial state.
pub trait Dynamics: Element {
    /// How many values of `noise` a reset reads.
    fn count_noise_values(&self) -> usize;
    /// `noise` is uniform on [0, 1).
    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]);
    fn advance_state(&mut self, action: f64) -> StepOutcome;
    /// The observation, padded with zeros.
    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE];
}

/// Maps [0, 1) to [low, high).
#[inline(always)]
fn rescale(noise: f64, low: f64, high: f64) -> f64 {
    noise * (high - low) + low
}

/// The same angle, from −π to π.
#[inline(always)]
fn wrap_angle(angle: f64) -> f64 {
    angle - 2.0 * PI * (angle / (2.0 * PI)).round()
}

#[inline(always)]
fn write_observation<T: Dynamics>(observations: Output<f32>, slot: usize, task: T) {
    let values = task.observe_state();
    for col in 0..MAX_OBSERVATION_SIZE {
        if col < observations.cols() {
            observations.set(slot, col, values[col] as f32);
        }
    }
}

#[inline(always)]
pub fn reset_task<T: Dynamics>(
    slot: usize,
    tasks: Output<T>,
    step_counts: Output<u64>,
    generators: Output<Generator>,
    observations: Output<f32>,
) {
    let mut task = tasks.get(slot, 0);
    let mut generator = generators.get(slot, 0);
    let mut noise = [0.0_f64; MAX_NOISE_COUNT];
    for index in 0..MAX_NOISE_COUNT {
        if index < task.count_noise_values() {
            noise[index] = generator.sample_unit_f64();
        }
    }
    task.reset_state(noise);
    tasks.set(slot, 0, task);
    step_counts.set(slot, 0, 0);
    generators.set(slot, 0, generator);
    write_observation(observations, slot, task);
}

#[inline(always)]
pub fn step_task<T: Dynamics>(
    slot: usize,
    tasks: Output<T>,
    step_counts: Output<u64>,
    generators: Output<Generator>,
    observations: Output<f32>,
    final_observations: Output<f32>,
    transitions: Output<Transition>,
    actions: Input<f32>,
    time_limit: u64,
) {
    let mut task = tasks.get(slot, 0);
    let step_count = step_counts.get(slot, 0).saturating_add(1);
    let outcome = task.advance_state(actions.get(slot, 0) as f64);
    let is_done = outcome.is_terminated || step_count >= time_limit;
    transitions.set(
        slot,
        0,
        Transition {
            reward: outcome.reward,
            is_done: is_done as u8,
            needs_bootstrap: (is_done && !outcome.is_terminated) as u8,
            is_life_lost: 0,
            is_autoreset_step: 0,
            padding: 0,
        },
    );
    if is_done {
        write_observation(final_observations, slot, task);
        reset_task::<T>(slot, tasks, step_counts, generators, observations);
    } else {
        tasks.set(slot, 0, task);
        step_counts.set(slot, 0, step_count);
        write_observation(observations, slot, task);
    }
}

pub const CART_TRACK_END: f64 = 2.4;
const POLE_MAX_ANGLE: f64 = 12.0 * (PI / 180.0);
const POLE_HALF_LENGTH: f64 = 0.5;
const CART_AND_POLE_MASS: f64 = 1.1;
const POLE_LEVER: f64 = 0.1 * POLE_HALF_LENGTH / CART_AND_POLE_MASS;
const CART_FORCE: f64 = 10.0;
const CART_TIME_STEP: f64 = 0.02;
const GRAVITY: f64 = 9.8;

/// The cart and pole of Barto, Sutton and Anderson (1983), by Euler's method: the cart's position
/// and velocity, and the pole's angle and angular velocity.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct CartPole(pub [f64; 4]);

impl Dynamics for CartPole {
    fn count_noise_values(&self) -> usize {
        4
    }

    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]) {
        for index in 0..MAX_NOISE_COUNT {
            self.0[index] = rescale(noise[index], -0.05, 0.05);
        }
    }

    #[inline(always)]
    fn advance_state(&mut self, action: f64) -> StepOutcome {
        let [x, velocity, angle, angular_velocity] = self.0;
        let [sin, cos] = [angle.sin(), angle.cos()];
        let thrust = (2.0 * action - 1.0) * (CART_FORCE / CART_AND_POLE_MASS)
            + POLE_LEVER * angular_velocity * angular_velocity * sin;
        let angular_acceleration = (GRAVITY * sin - cos * thrust)
            / (POLE_HALF_LENGTH * 4.0 / 3.0 - POLE_LEVER * cos * cos);
        let acceleration = thrust - POLE_LEVER * angular_acceleration * cos;
        self.0 = [
            x + CART_TIME_STEP * velocity,
            velocity + CART_TIME_STEP * acceleration,
            angle + CART_TIME_STEP * angular_velocity,
            angular_velocity + CART_TIME_STEP * angular_acceleration,
        ];
        StepOutcome {
            reward: 1.0,
            is_terminated: self.0[0].abs() > CART_TRACK_END || self.0[2].abs() > POLE_MAX_ANGLE,
        }
    }

    #[inline(always)]
    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        [self.0[0], self.0[1], self.0[2], self.0[3], 0.0, 0.0]
    }
}

const ACROBOT_TIME_STEP: f64 = 0.2;

/// The acrobot of Sutton and Barto's book, by one fourth-order Runge-Kutta step: the upper link's
/// angle from hanging, the lower link's angle to it, and their angular velocities.
///
/// Both links have unit mass, length and moment of inertia, with the mass at their middle.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Acrobot(pub [f64; 4]);

/// The state's derivative under a torque at the elbow.
fn differentiate_acrobot(state: [f64; 4], torque: f64) -> [f64; 4] {
    let [shoulder, elbow, shoulder_velocity, elbow_velocity] = state;
    let [sin, cos] = [elbow.sin(), elbow.cos()];
    let [inertia, coupling] = [3.5 + cos, 1.25 + 0.5 * cos];
    let lower_weight = 0.5 * GRAVITY * (shoulder + elbow).sin();
    let shoulder_load = 1.5 * GRAVITY * shoulder.sin() + lower_weight
        - sin * elbow_velocity * (0.5 * elbow_velocity + shoulder_velocity);
    let elbow_load = 0.5 * shoulder_velocity * shoulder_velocity * sin + lower_weight;
    let elbow_acceleration = (torque + coupling / inertia * shoulder_load - elbow_load)
        / (1.25 - coupling * coupling / inertia);
    [
        shoulder_velocity,
        elbow_velocity,
        -(coupling * elbow_acceleration + shoulder_load) / inertia,
        elbow_acceleration,
    ]
}

fn extrapolate(state: [f64; 4], derivative: [f64; 4], duration: f64) -> [f64; 4] {
    let mut result = state;
    for index in 0..4 {
        result[index] += duration * derivative[index];
    }
    result
}

impl Dynamics for Acrobot {
    fn count_noise_values(&self) -> usize {
        4
    }

    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]) {
        for index in 0..MAX_NOISE_COUNT {
            self.0[index] = rescale(noise[index], -0.1, 0.1);
        }
    }

    fn advance_state(&mut self, action: f64) -> StepOutcome {
        let torque = action - 1.0;
        let k1 = differentiate_acrobot(self.0, torque);
        let k2 = differentiate_acrobot(extrapolate(self.0, k1, ACROBOT_TIME_STEP / 2.0), torque);
        let k3 = differentiate_acrobot(extrapolate(self.0, k2, ACROBOT_TIME_STEP / 2.0), torque);
        let mut slope = differentiate_acrobot(extrapolate(self.0, k3, ACROBOT_TIME_STEP), torque);
        for index in 0..4 {
            slope[index] += k1[index] + 2.0 * (k2[index] + k3[index]);
        }
        let [shoulder, elbow, shoulder_velocity, elbow_velocity] =
            extrapolate(self.0, slope, ACROBOT_TIME_STEP / 6.0);
        self.0 = [
            wrap_angle(shoulder),
            wrap_angle(elbow),
            shoulder_velocity.clamp(-4.0 * PI, 4.0 * PI),
            elbow_velocity.clamp(-9.0 * PI, 9.0 * PI),
        ];
        let is_terminated = -shoulder.cos() - (shoulder + elbow).cos() > 1.0;
        StepOutcome { reward: if is_terminated { 0.0 } else { -1.0 }, is_terminated }
    }

    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        let [shoulder, elbow, shoulder_velocity, elbow_velocity] = self.0;
        [
            shoulder.cos(),
            shoulder.sin(),
            elbow.cos(),
            elbow.sin(),
            shoulder_velocity,
            elbow_velocity,
        ]
    }
}

pub const ROAD_START: f64 = -1.2;
const ROAD_END: f64 = 0.6;
const CAR_MAX_SPEED: f64 = 0.07;
const CAR_GRAVITY: f64 = 0.0025;

/// Moore's (1990) mountain car, with three throttle settings: its position and velocity.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct MountainCar(pub [f64; 2]);

impl MountainCar {
    /// Returns whether the car is at `goal` or beyond, and not rolling back.
    fn apply_thrust(&mut self, thrust: f64, goal: f64) -> bool {
        let [x, velocity] = self.0;
        let velocity = (velocity + thrust - CAR_GRAVITY * (3.0 * x).cos())
            .clamp(-CAR_MAX_SPEED, CAR_MAX_SPEED);
        let x = (x + velocity).clamp(ROAD_START, ROAD_END);
        self.0 = [x, if x <= ROAD_START { velocity.max(0.0) } else { velocity }];
        x >= goal && self.0[1] >= 0.0
    }
}

impl Dynamics for MountainCar {
    fn count_noise_values(&self) -> usize {
        1
    }

    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]) {
        self.0 = [rescale(noise[0], -0.6, -0.4), 0.0];
    }

    fn advance_state(&mut self, action: f64) -> StepOutcome {
        StepOutcome { reward: -1.0, is_terminated: self.apply_thrust(0.001 * (action - 1.0), 0.5) }
    }

    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        [self.0[0], self.0[1], 0.0, 0.0, 0.0, 0.0]
    }
}

/// The same car with a continuous throttle, rewarded for arriving and penalised by its square.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct MountainCarContinuous(pub MountainCar);

impl Dynamics for MountainCarContinuous {
    fn count_noise_values(&self) -> usize {
        self.0.count_noise_values()
    }

    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]) {
        self.0.reset_state(noise);
    }

    fn advance_state(&mut self, action: f64) -> StepOutcome {
        let is_terminated = self.0.apply_thrust(0.0015 * action, 0.45);
        let bonus: f64 = if is_terminated { 100.0 } else { 0.0 };
        StepOutcome { reward: bonus - 0.1 * action * action, is_terminated }
    }

    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        self.0.observe_state()
    }
}

const PENDULUM_GRAVITY: f64 = 10.0;
const PENDULUM_TIME_STEP: f64 = 0.05;
const PENDULUM_MAX_SPEED: f64 = 8.0;

/// A rod of unit mass and length with a weak motor at its pivot, by semi-implicit Euler: its angle
/// from upright, and its angular velocity.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Pendulum(pub [f64; 2]);

impl Dynamics for Pendulum {
    fn count_noise_values(&self) -> usize {
        2
    }

    fn reset_state(&mut self, noise: [f64; MAX_NOISE_COUNT]) {
        self.0 = [rescale(noise[0], -PI, PI), rescale(noise[1], -1.0, 1.0)];
    }

    fn advance_state(&mut self, torque: f64) -> StepOutcome {
        let [angle, velocity] = self.0;
        let wrapped = wrap_angle(angle);
        let cost = wrapped * wrapped + 0.1 * velocity * velocity + 0.001 * torque * torque;
        let acceleration = 1.5 * PENDULUM_GRAVITY * angle.sin() + 3.0 * torque;
        let velocity = (velocity + PENDULUM_TIME_STEP * acceleration)
            .clamp(-PENDULUM_MAX_SPEED, PENDULUM_MAX_SPEED);
        self.0 = [angle + PENDULUM_TIME_STEP * velocity, velocity];
        StepOutcome { reward: -cost, is_terminated: false }
    }

    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        [self.0[0].cos(), self.0[0].sin(), self.0[1], 0.0, 0.0, 0.0]
    }
}

pub const GRID_SIDE: u8 = 10;

/// The 10 × 10 gridworld of Thomas (2011): the column and row, each from 1 to 10.
///
/// Actions are up, down, left and right. Each move costs 1, so the best return is −18.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Gridworld(pub [u8; 2]);

impl Dynamics for Gridworld {
    fn count_noise_values(&self) -> usize {
        0
    }

    fn reset_state(&mut self, _: [f64; MAX_NOISE_COUNT]) {
        self.0 = [1_u8; 2];
    }

    fn advance_state(&mut self, action: f64) -> StepOutcome {
        let axis = (action < 2.0) as usize;
        let change = if action == 0.0 || action == 3.0 { 1 } else { -1 };
        self.0[axis] = (self.0[axis] as i32 + change).clamp(1, GRID_SIDE as i32) as u8;
        StepOutcome {
            reward: -1.0,
            is_terminated: self.0[0] == GRID_SIDE && self.0[1] == GRID_SIDE,
        }
    }

    fn observe_state(&self) -> [f64; MAX_OBSERVATION_SIZE] {
        [self.0[0] as f64, self.0[1] as f64, 0.0, 0.0, 0.0, 0.0]
    }
}
