//! The distribution of the action values that one head decides, and its record of each sample.
//!
//! The arithmetic is in `kernels::distribution`.

use std::{ops::Range, sync::LazyLock};

use super::Head;
use crate::{
    Result,
    kernels::{self, ActionComponent, ZIGGURAT_LAYER_COUNT, ZIGGURAT_TAIL_START},
    ops::{self, Backend, Domain, Generator, Matrix, View, ViewMut},
    spaces::{Action, Spaces, compute_action_scale},
};

/// The half-width of each layer of the normal distribution's ziggurat, and the density there.
static ZIGGURAT: LazyLock<Vec<f64>> = LazyLock::new(|| {
    /// The area of each layer, under the unnormalised density (Marsaglia and Tsang 2000).
    const LAYER_AREA: f64 = 4.928_673_233_99e-3;
    let density = |x: f64| (-0.5 * x * x).exp();
    let narrow = |&x: &f64| Some((-2.0 * (LAYER_AREA / x + density(x)).ln()).sqrt());
    let upper_layers =
        std::iter::successors(Some(ZIGGURAT_TAIL_START), narrow).take(ZIGGURAT_LAYER_COUNT - 1);
    let half_widths =
        [LAYER_AREA / density(ZIGGURAT_TAIL_START)].into_iter().chain(upper_layers).chain([0.0]);
    half_widths.flat_map(|x| [x, density(x)]).collect()
});

/// How a head's outputs become some of an action's values.
#[derive(Clone, Debug)]
pub struct Distribution {
    /// The discrete components, then the continuous ones, which is the order of their random numbers.
    components: Vec<ActionComponent>,
    width: usize,
}

impl Distribution {
    /// The distribution of the values that `head` decides.
    pub fn new(spaces: &Spaces, head: &Head) -> Self {
        let (mut components, mut width, mut mask_index, mut std_index) = (Vec::new(), 0, 0, 0);
        for (action_index, action) in
            spaces.actions().into_iter().enumerate().take(head.actions.end)
        {
            let is_own = action_index >= head.actions.start;
            let (category_count, parameter_index, (offset, scale), (low, high)) = match action {
                Action::Discrete(range) => {
                    mask_index += range.n;
                    (range.n, mask_index - range.n, (range.start as f32, 1.0), (f32::MIN, f32::MAX))
                }
                Action::Real(low, high) if is_own => {
                    std_index += 1;
                    (0, std_index - 1, compute_action_scale((low, high)), (low, high))
                }
                Action::Real(..) => continue,
            };
            if is_own {
                let [column, category_count, parameter_index, action_index] =
                    [width, category_count, parameter_index, action_index]
                        .map(|index| index as u32);
                components.push(ActionComponent {
                    column,
                    category_count,
                    parameter_index,
                    action_index,
                    offset,
                    scale,
                    low,
                    high,
                });
                width += category_count.max(1) as usize;
            }
        }
        components.sort_by_key(|component| component.category_count == 0);
        Self { components, width }
    }

    /// The number of outputs that it reads.
    pub fn width(&self) -> usize {
        self.width
    }

    /// How many of its values are continuous.
    pub fn continuous_count(&self) -> usize {
        self.components.iter().filter(|component| component.category_count == 0).count()
    }
}

/// One head's distribution on a backend, and what it sampled in each row.
#[derive(Debug)]
pub(super) struct ActionHeadState {
    pub head: Head,
    components: Matrix<ActionComponent>,
    /// Each output's component.
    component_indices: Matrix<u32>,
    ziggurat: Matrix<f64>,
    /// One row, with each continuous value's standard deviation.
    pub std: Matrix,
    samples: Matrix,
}

impl ActionHeadState {
    pub fn new(spaces: &Spaces, head: &Head, backend: Backend, rows: usize) -> Result<Self> {
        let distribution = Distribution::new(spaces, head);
        let (components, width, continuous_count) =
            (&distribution.components, distribution.width, distribution.continuous_count());
        let mut component_indices = vec![0; width];
        for (index, component) in (0..).zip(components) {
            component_indices[component.column as usize..]
                [..component.category_count.max(1) as usize]
                .fill(index);
        }
        let ziggurat = if continuous_count > 0 { &ZIGGURAT[..] } else { &[] };
        Ok(Self {
            head: head.clone(),
            components: Matrix::from_values(backend, 1, components.len(), components)?,
            component_indices: Matrix::from_values(backend, 1, width, &component_indices)?,
            ziggurat: Matrix::from_values(backend, ziggurat.len() / 2, 2, ziggurat)?,
            std: Matrix::from_values(backend, 1, continuous_count, &vec![1.0; continuous_count])?,
            samples: Matrix::zeros(backend, rows, width + components.len() + 1)?,
        })
    }

    pub fn set_log_std(&mut self, log_std: View) -> Result<()> {
        ops::launch(
            Domain::Threads(log_std.shape().1),
            kernels::compute_action_std,
            (self.std.view_mut(), log_std),
        )
    }

    /// Samples from `generators`, or takes the mode without them. The views have `rows.len()` rows.
    pub fn select_actions(
        &mut self,
        rows: Range<usize>,
        actions: ViewMut,
        outputs: View,
        masks: View<u8>,
        generators: Option<ViewMut<Generator>>,
    ) -> Result<()> {
        let (samples, components, std) =
            (self.samples.rows_mut(rows.clone()), self.components.view(), self.std.view());
        let (inverse_temperature, exploration_probability) =
            (self.head.temperature.recip(), self.head.exploration_probability);
        let arguments = (
            actions,
            samples,
            generators,
            outputs,
            masks,
            components,
            std,
            self.ziggurat.view(),
            inverse_temperature,
            exploration_probability,
        );
        ops::launch(Domain::Rows(rows.len()), kernels::select_action, arguments)
    }

    /// Writes the gradients of weights·log π + entropy_weight·H for the outputs and for log σ.
    pub fn compute_gradients(
        &self,
        rows: Range<usize>,
        (outputs, log_std): (ViewMut, Option<ViewMut>),
        weights: Option<View>,
        entropy_weight: f32,
        valid: Option<View>,
    ) -> Result<()> {
        let (outputs, log_std) =
            (outputs.rows(rows.clone()), log_std.map(|log_std| log_std.rows(rows.clone())));
        let (samples, components, std) =
            (self.samples.rows(rows.clone()), self.components.view(), self.std.view());
        let arguments = (
            outputs,
            log_std,
            samples,
            components,
            std,
            weights,
            valid,
            self.head.temperature.recip(),
            entropy_weight,
        );
        ops::launch(Domain::Rows(rows.len()), kernels::compute_head_gradient, arguments)
    }

    /// Writes `weight` times the mean over `rows` of the exact Fisher matrix of the outputs.
    pub fn compute_fisher(&self, rows: Range<usize>, weight: f32, out: ViewMut) -> Result<()> {
        let domain = Domain::Threads(Domain::Chunks(out.shape()).count_threads());
        let (samples, components, std) =
            (self.samples.rows(rows), self.components.view(), self.std.view());
        let arguments = (
            out,
            samples,
            components,
            self.component_indices.view(),
            std,
            weight * self.head.exploration_probability,
            self.head.temperature.recip(),
        );
        ops::launch(domain, kernels::compute_head_fisher_chunk, arguments)
    }

    /// Adds the first rows' log-probabilities and entropies to the two columns of `out`.
    pub fn add_log_probabilities_and_entropies(&self, out: ViewMut) -> Result<()> {
        let rows = out.shape().0;
        let arguments = (out, self.samples.rows(0..rows), self.components.view(), self.std.view());
        ops::launch(Domain::Rows(rows), kernels::add_log_probability_and_entropy, arguments)
    }

    /// Copies these `rows` of `source` to the first rows.
    pub fn copy_rows_from(&mut self, source: &Self, rows: Range<usize>) -> Result<()> {
        ops::copy(self.std.view_mut(), source.std.view())?;
        ops::copy_rows(self.samples.view_mut(), 0, source.samples.view(), rows.start, rows.len())
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::random::{Purpose, create_stream, to_generator};

    #[test]
    fn sampled_actions_equal_those_of_rand_from_the_same_stream() -> Result<()> {
        const COUNT: usize = 200_000;
        let spaces = Spaces::continuous(1, &vec![(f32::MIN, f32::MAX); COUNT]);
        let head = Head {
            layer: 0,
            log_std: Some(1),
            actions: 0..COUNT,
            temperature: 1.0,
            exploration_probability: 1.0,
        };
        let mut state = ActionHeadState::new(&spaces, &head, Backend::Cpu, 1)?;
        let mut rng = create_stream(1, Purpose::Action, 0);
        let mut generators = Matrix::from_values(Backend::Cpu, 1, 1, &[to_generator(&rng)])?;
        let (mut actions, means) =
            (Matrix::zeros(Backend::Cpu, 1, COUNT)?, Matrix::zeros(Backend::Cpu, 1, COUNT)?);
        let masks = Matrix::zeros(Backend::Cpu, 1, 0)?;
        state.select_actions(
            0..1,
            actions.view_mut(),
            means.view(),
            masks.view(),
            Some(generators.view_mut()),
        )?;
        let expected: Vec<f32> =
            (0..COUNT).map(|_| rng.sample(rand_distr::StandardNormal)).collect();
        assert!(expected.iter().any(|&x| f64::from(x.abs()) > ZIGGURAT_TAIL_START));
        assert!(
            actions
                .to_vec()?
                .iter()
                .zip(expected)
                .all(|(actual, expected)| (actual - expected).abs() < 1e-6)
        );
        Ok(())
    }
}
