//! Observation and action spaces, as lists of named components.

use serde::{Deserialize, Serialize};

use crate::{Result, error::require};

/// Integers are stored as `f32`, which is exact up to this magnitude.
const MAX_EXACT_INTEGER: i64 = 1 << 24;
/// The maximum number of values, categories or pixels in one component.
const MAX_SIZE: usize = 1 << 24;

/// The size of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ImageShape {
    /// The height in pixels.
    pub height: usize,
    /// The width in pixels.
    pub width: usize,
    /// Values for each pixel.
    pub channels: usize,
}

impl ImageShape {
    /// The number of values.
    pub fn size(self) -> usize {
        self.height.saturating_mul(self.width).saturating_mul(self.channels)
    }
}

/// One component of an observation or an action.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpaceComponent<Kind> {
    /// Its Dict key or Tuple index, with dots between nesting levels. Any other space has one
    /// component, with an empty name.
    pub name: String,
    /// The shape of its array. It is empty for a scalar.
    pub shape: Vec<usize>,
    /// The type of its values.
    pub kind: Kind,
}

impl<Kind> SpaceComponent<Kind> {
    /// The number of values.
    pub fn size(&self) -> usize {
        self.shape.iter().fold(1, |size, dimension| size.saturating_mul(*dimension))
    }
}

/// The integers from `start` to `start + n − 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discrete {
    /// The number of categories.
    pub n: usize,
    /// The smallest value.
    pub start: i64,
}

impl Discrete {
    /// The category index of `value`, or `None` if it is not in the range.
    pub fn index(self, value: f32) -> Option<usize> {
        let index = f64::from(value) - self.start as f64;
        (index >= 0.0 && index < self.n as f64 && index.fract() == 0.0).then_some(index as usize)
    }
}

/// The type of an observation component's values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObservationKind {
    /// Continuous values, which are normalized.
    Real,
    /// Discrete values, each with its range, which are one-hot encoded.
    Discrete(Vec<Discrete>),
    /// `u8` pixels, the input of convolutions. With two dimensions and `channels_first`, there is
    /// one channel.
    Image {
        /// Whether the shape is channels × height × width, not height × width × channels.
        channels_first: bool,
        /// The maximum pixel value, which is scaled to 1.
        max: u8,
    },
}

impl SpaceComponent<ObservationKind> {
    /// The size of an image, or `None` for any other component.
    pub fn image(&self) -> Option<ImageShape> {
        match (&self.kind, &self.shape[..]) {
            (ObservationKind::Image { channels_first: true, .. }, &[channels, height, width])
            | (ObservationKind::Image { channels_first: false, .. }, &[height, width, channels]) => {
                Some(ImageShape { height, width, channels })
            }
            (ObservationKind::Image { channels_first: true, .. }, &[height, width]) => {
                Some(ImageShape { height, width, channels: 1 })
            }
            _ => None,
        }
    }
}

/// The type of an action component's values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ActionKind {
    /// Continuous values, each with its lower and upper bound. `f32::MIN` and `f32::MAX` mean
    /// unbounded.
    Real(Vec<(f32, f32)>),
    /// Discrete values, each with its range.
    Discrete(Vec<Discrete>),
}

/// One value of an action.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// A continuous action with its lower and upper bound.
    Real(f32, f32),
    /// A discrete action.
    Discrete(Discrete),
}

/// The center and half-width that map a policy's ±1 to these bounds.
///
/// Bounds that are 1e6 or more apart count as unbounded, and do not scale the action.
pub fn compute_action_scale((low, high): (f32, f32)) -> (f32, f32) {
    if high - low < 1e6 { (0.5 * (low + high), 0.5 * (high - low)) } else { (0.0, 1.0) }
}

/// Scales the policy's output `value` to `bounds`, and clips it.
pub fn scale_to_bounds(value: f32, bounds: (f32, f32)) -> f32 {
    let (center, half_width) = compute_action_scale(bounds);
    (center + half_width * value).max(bounds.0).min(bounds.1)
}

/// The observation and action spaces of one environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spaces {
    /// The observation's components.
    pub observation: Vec<SpaceComponent<ObservationKind>>,
    /// The action's components.
    pub action: Vec<SpaceComponent<ActionKind>>,
    /// Whether each observation has an action mask of the valid categories.
    pub masked: bool,
}

impl Spaces {
    /// A vector observation, and one discrete action with `category_count` categories.
    pub fn discrete(observation_size: usize, category_count: usize) -> Self {
        Self::with_vector_observation(
            observation_size,
            vec![],
            ActionKind::Discrete(vec![Discrete { n: category_count, start: 0 }]),
        )
    }

    /// A vector observation, and one continuous action for each pair of `bounds`.
    pub fn continuous(observation_size: usize, bounds: &[(f32, f32)]) -> Self {
        let finite = bounds.iter().map(|(low, high)| (low.max(f32::MIN), high.min(f32::MAX)));
        Self::with_vector_observation(
            observation_size,
            vec![bounds.len()],
            ActionKind::Real(finite.collect()),
        )
    }

    fn with_vector_observation(
        observation_size: usize,
        shape: Vec<usize>,
        kind: ActionKind,
    ) -> Self {
        Self {
            observation: vec![SpaceComponent {
                name: String::new(),
                shape: vec![observation_size],
                kind: ObservationKind::Real,
            }],
            action: vec![SpaceComponent { name: String::new(), shape, kind }],
            masked: false,
        }
    }

    /// The observation components that are not images. Their values are concatenated in one row.
    pub fn flat_components(&self) -> impl Iterator<Item = &SpaceComponent<ObservationKind>> {
        self.observation.iter().filter(|component| component.image().is_none())
    }

    /// The total size of [`Spaces::flat_components`].
    pub fn flat_observation_size(&self) -> usize {
        self.flat_components().map(SpaceComponent::size).sum()
    }

    /// The observation's components that are images.
    pub fn images(&self) -> impl Iterator<Item = (&SpaceComponent<ObservationKind>, ImageShape)> {
        self.observation.iter().filter_map(|component| Some((component, component.image()?)))
    }

    /// Every value of an action, in order.
    pub fn actions(&self) -> Vec<Action> {
        let list_values = |component: &SpaceComponent<ActionKind>| -> Vec<Action> {
            match &component.kind {
                ActionKind::Real(bounds) => {
                    bounds.iter().map(|&(low, high)| Action::Real(low, high)).collect()
                }
                ActionKind::Discrete(ranges) => {
                    ranges.iter().copied().map(Action::Discrete).collect()
                }
            }
        };
        self.action.iter().flat_map(list_values).collect()
    }

    /// The discrete actions, in order. A mask has an entry for each category of each.
    pub fn discrete_actions(&self) -> impl Iterator<Item = &Discrete> {
        self.action.iter().flat_map(|component| match &component.kind {
            ActionKind::Discrete(ranges) => &ranges[..],
            ActionKind::Real(_) => &[],
        })
    }

    /// The length of one mask, or zero if there are none.
    pub fn mask_size(&self) -> usize {
        if self.masked { self.discrete_actions().map(|range| range.n).sum() } else { 0 }
    }

    /// Short descriptions of the observation space and the action space.
    pub fn describe(&self) -> (String, String) {
        let observation = describe_components(&self.observation, |kind| match kind {
            ObservationKind::Real => "real".into(),
            ObservationKind::Discrete(ranges) => describe_ranges(ranges),
            ObservationKind::Image { channels_first: true, .. } => "image, channels first,".into(),
            ObservationKind::Image { channels_first: false, .. } => "image, channels last,".into(),
        });
        let action = describe_components(&self.action, |kind| match kind {
            ActionKind::Real(_) => "real".into(),
            ActionKind::Discrete(ranges) => describe_ranges(ranges),
        });
        (observation, action + if self.masked { ", masked" } else { "" })
    }

    /// Rejects spaces that are inconsistent or exceed the size limits.
    pub fn validate(&self) -> Result<()> {
        require!(
            !self.observation.is_empty() && !self.action.is_empty(),
            "a space has no components"
        );
        for component in &self.observation {
            let ranges = match &component.kind {
                ObservationKind::Discrete(ranges) => Some(&ranges[..]),
                ObservationKind::Image { max, .. } => {
                    require!(
                        component.image().is_some() && *max > 0,
                        "image `{}` needs three dimensions and a range",
                        component.name
                    );
                    None
                }
                ObservationKind::Real => None,
            };
            validate_component(component, "observation", ranges)?;
        }
        for component in &self.action {
            match &component.kind {
                ActionKind::Discrete(ranges) => {
                    validate_component(component, "action", Some(ranges))?
                }
                ActionKind::Real(bounds) => {
                    validate_component(component, "action", None)?;
                    let is_valid = |(low, high): &(f32, f32)| {
                        low.is_finite() && high.is_finite() && low <= high
                    };
                    require!(
                        bounds.len() == component.size() && bounds.iter().all(is_valid),
                        "{} needs a lower and an upper bound for each value",
                        format_label("action", &component.name)
                    );
                }
            }
        }
        Ok(())
    }
}

fn describe_components<Kind>(
    components: &[SpaceComponent<Kind>],
    kind: impl Fn(&Kind) -> String,
) -> String {
    let describe = |component: &SpaceComponent<Kind>| {
        let name =
            if component.name.is_empty() { String::new() } else { format!("{}: ", component.name) };
        let shape = if component.shape.is_empty() {
            String::new()
        } else {
            format!(" {:?}", component.shape)
        };
        format!("{name}{}{shape}", kind(&component.kind))
    };
    components.iter().map(describe).collect::<Vec<_>>().join("; ")
}

fn describe_ranges(ranges: &[Discrete]) -> String {
    match ranges {
        [first, rest @ ..] if rest.iter().all(|range| range == first) => {
            format!("{} to {}", first.start, first.start + first.n as i64 - 1)
        }
        _ => "discrete".into(),
    }
}

/// "observation" for a component with no name, and "observation `name`" for any other.
pub(crate) fn format_label(space_name: &str, name: &str) -> String {
    if name.is_empty() { space_name.into() } else { format!("{space_name} `{name}`") }
}

fn validate_component<Kind>(
    component: &SpaceComponent<Kind>,
    space_name: &str,
    ranges: Option<&[Discrete]>,
) -> Result<()> {
    let label = format_label(space_name, &component.name);
    require!(
        (1..=MAX_SIZE).contains(&component.size()),
        "{label} must have from 1 to {MAX_SIZE} values"
    );
    if let Some(ranges) = ranges {
        let category_count = ranges.iter().fold(0_usize, |sum, range| sum.saturating_add(range.n));
        let is_representable = |range: &Discrete| {
            range.n > 0
                && (-MAX_EXACT_INTEGER..=MAX_EXACT_INTEGER - range.n as i64).contains(&range.start)
        };
        require!(
            ranges.len() == component.size()
                && category_count <= MAX_SIZE
                && ranges.iter().all(is_representable),
            "{label} needs a range for each value, within ±{MAX_EXACT_INTEGER} and with at most {MAX_SIZE} categories in total"
        );
    }
    Ok(())
}
