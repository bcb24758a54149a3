//! Each built-in task's id, time limit, spaces and rendering. The dynamics are in `kernels::tasks`.

use std::f64::consts::PI;

use bytemuck::Zeroable;
use rand::RngExt;

use super::{Acrobot, CartPole, Gridworld, MountainCar, MountainCarContinuous, Pendulum};
use crate::{
    env::{Discrete, ObservationKind, Spaces, Stroke, Task},
    kernels::{CART_TRACK_END, Dynamics, GRID_SIDE, MAX_NOISE_COUNT, ROAD_START},
    random::Stream,
};

/// The methods of [`Task`] that follow from [`Dynamics`].
macro_rules! delegate_to_dynamics {
    () => {
        fn start(rng: &mut Stream) -> Self {
            let (mut task, mut noise) = (Self::zeroed(), [0.0; MAX_NOISE_COUNT]);
            noise[..task.count_noise_values()].fill_with(|| rng.random_range(0.0..1.0));
            task.reset_state(noise);
            task
        }

        fn step(&mut self, action: &[f32], _: &mut Stream) -> (f64, bool) {
            let outcome = self.advance_state(action[0].into());
            (outcome.reward, outcome.is_terminated)
        }

        fn observe(&self, out: &mut [f32]) {
            out.iter_mut().zip(self.observe_state()).for_each(|(out, value)| *out = value as f32);
        }
    };
}

impl Task for CartPole {
    const NAME: &'static str = "CartPole-v1";
    const TIME_LIMIT: u64 = 500;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        Spaces::discrete(4, 2)
    }

    fn draw(&self) -> Vec<Stroke> {
        let ([x, _, angle, _], y) = (self.0, -0.5);
        let x = 1.4 * x / CART_TRACK_END;
        vec![
            Stroke::line([-1.4, y], [1.4, y], 0.008, Stroke::GROUND),
            Stroke::line([x - 0.1, y], [x + 0.1, y], 0.08, Stroke::BODY),
            Stroke::rod([x, y], angle, 0.9, Stroke::ACCENT),
        ]
    }
}

impl Task for Acrobot {
    const NAME: &'static str = "Acrobot-v1";
    const TIME_LIMIT: u64 = 500;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        Spaces::discrete(6, 3)
    }

    fn draw(&self) -> Vec<Stroke> {
        let (length, [shoulder, elbow, ..]) = (0.45, self.0);
        let upper = Stroke::rod([0.0; 2], PI - shoulder, length, Stroke::BODY);
        let lower = Stroke::rod(upper.to, PI - shoulder - elbow, length, Stroke::ACCENT);
        vec![Stroke::line([-1.5, length], [1.5, length], 0.008, Stroke::GROUND), upper, lower]
    }
}

impl Task for MountainCar {
    const NAME: &'static str = "MountainCar-v0";
    const TIME_LIMIT: u64 = 200;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        Spaces::discrete(2, 3)
    }

    fn draw(&self) -> Vec<Stroke> {
        let project = |x: f64, height: f64| [(x + 0.3) / 0.6, 0.6 * (3.0 * x).sin() - 0.1 + height];
        let locate_road = |segment: i32| project(ROAD_START + f64::from(segment) * 0.05, 0.0);
        let road = (0..36).map(|segment| {
            Stroke::line(locate_road(segment), locate_road(segment + 1), 0.008, Stroke::GROUND)
        });
        let flag = Stroke::line(project(0.5, 0.0), project(0.5, 0.3), 0.015, Stroke::ACCENT);
        road.chain([flag, Stroke::disc(project(self.0[0], 0.09), 0.07, Stroke::BODY)]).collect()
    }
}

impl Task for MountainCarContinuous {
    const NAME: &'static str = "MountainCarContinuous-v0";
    const TIME_LIMIT: u64 = 999;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        Spaces::continuous(2, &[(-1.0, 1.0)])
    }

    fn draw(&self) -> Vec<Stroke> {
        self.0.draw()
    }
}

impl Task for Pendulum {
    const NAME: &'static str = "Pendulum-v1";
    const TIME_LIMIT: u64 = 200;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        Spaces::continuous(3, &[(-2.0, 2.0)])
    }

    fn draw(&self) -> Vec<Stroke> {
        vec![
            Stroke::rod([0.0; 2], -self.0[0], 0.85, Stroke::BODY),
            Stroke::disc([0.0; 2], 0.06, Stroke::GROUND),
        ]
    }
}

impl Gridworld {
    /// Cells along each side.
    pub const SIDE: u8 = GRID_SIDE;
}

impl Task for Gridworld {
    const NAME: &'static str = "Gridworld-v0";
    const TIME_LIMIT: u64 = 1000;

    delegate_to_dynamics!();

    fn spaces() -> Spaces {
        let mut spaces = Spaces::discrete(2, 4);
        spaces.observation[0].kind =
            ObservationKind::Discrete(vec![Discrete { n: Self::SIDE.into(), start: 1 }; 2]);
        spaces
    }

    fn draw(&self) -> Vec<Stroke> {
        let project = |cell: [u8; 2]| cell.map(|index| 0.19 * (f64::from(index) - 5.5));
        let cells = (1..=Self::SIDE).flat_map(|x| {
            (1..=Self::SIDE).map(move |y| Stroke::disc(project([x, y]), 0.015, Stroke::GROUND))
        });
        let goal = Stroke::disc(project([Self::SIDE; 2]), 0.08, Stroke::ACCENT);
        cells.chain([goal, Stroke::disc(project(self.0), 0.06, Stroke::BODY)]).collect()
    }
}
