//! Running moments, and the features that a network sees in place of raw observations.

use serde::{Deserialize, Serialize};

use crate::{
    Result, config,
    kernels::{self, FeatureSegment},
    ops::{self, Backend, ColumnMoments, Domain, Matrix, View, ViewMut},
    spaces::{ObservationKind, SpaceComponent, Spaces},
};

/// The mean and variance of each column of some rows, on the host and in files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moments {
    /// The number of rows.
    pub count: u64,
    /// Each column's mean.
    pub mean: Vec<f64>,
    /// Each column's variance.
    pub variance: Vec<f64>,
}

impl Moments {
    /// The moments of no rows.
    pub fn new(column_count: usize) -> Self {
        Self { count: 0, mean: vec![0.0; column_count], variance: vec![0.0; column_count] }
    }

    /// The moments of the columns of `values`.
    pub fn compute(values: View) -> Result<Self> {
        let mut moments = Matrix::zeros(values.backend(), values.shape().1, 1)?;
        ops::compute_moments(moments.view_mut(), values, None)?;
        Self::download(moments.view())
    }

    /// Reads a row for each column.
    pub fn download(moments: View<ColumnMoments>) -> Result<Self> {
        let columns = moments.to_vec()?;
        let (mean, variance) = columns.iter().map(|column| (column.mean, column.variance)).unzip();
        Ok(Self { count: columns.first().map_or(0, |column| column.count), mean, variance })
    }

    /// A matrix with a row for each column.
    pub fn upload(&self, backend: Backend) -> Result<Matrix<ColumnMoments>> {
        let columns = self
            .mean
            .iter()
            .zip(&self.variance)
            .map(|(&mean, &variance)| ColumnMoments { count: self.count, mean, variance });
        let columns: Vec<_> = columns.collect();
        Matrix::from_values(backend, columns.len(), 1, &columns)
    }

    pub(super) fn has_columns(&self, column_count: usize) -> bool {
        self.mean.len() == column_count && self.variance.len() == column_count
    }
}

/// Turns observed values into features: real values are normalised, and discrete ones made one-hot.
#[derive(Debug)]
pub struct Normalizer {
    segments: Matrix<FeatureSegment>,
    is_enabled: bool,
    has_real_values: bool,
    clip: f32,
    moments: Matrix<ColumnMoments>,
    /// A row of offsets and a row of scales.
    transform: Matrix,
}

impl Normalizer {
    /// A normaliser that has seen `moments`.
    pub fn new(
        spaces: &Spaces,
        settings: &config::Env,
        moments: &Moments,
        backend: Backend,
    ) -> Result<Self> {
        let (mut segments, mut first_value, mut first_feature) = (Vec::new(), 0, 0);
        let mut add_segment = |width: usize, first_category: Option<i64>| {
            let (width, is_one_hot) = (width as u32, u32::from(first_category.is_some()));
            let first_category = first_category.unwrap_or(0) as f32;
            segments.push(FeatureSegment {
                first_value,
                first_feature,
                width,
                is_one_hot,
                first_category,
            });
            first_value += if is_one_hot != 0 { 1 } else { width };
            first_feature += width;
        };
        for component in spaces.flat_components() {
            match &component.kind {
                ObservationKind::Discrete(ranges) => {
                    ranges.iter().for_each(|range| add_segment(range.n, Some(range.start)))
                }
                _ => add_segment(component.size(), None),
            }
        }
        let value_count = moments.mean.len();
        let identity = [vec![0.0; value_count], vec![1.0; value_count]].concat();
        let mut normalizer = Self {
            segments: Matrix::from_values(backend, 1, segments.len(), &segments)?,
            is_enabled: settings.norm_obs,
            has_real_values: segments.iter().any(|segment| segment.is_one_hot == 0),
            clip: if settings.norm_obs { settings.clip_obs as f32 } else { f32::INFINITY },
            moments: moments.upload(backend)?,
            transform: Matrix::from_values(backend, 2, value_count, &identity)?,
        };
        if normalizer.is_enabled {
            normalizer.update_transform()?;
        }
        Ok(normalizer)
    }

    /// How many features a component that is not an image becomes.
    pub fn feature_count(component: &SpaceComponent<ObservationKind>) -> usize {
        match &component.kind {
            ObservationKind::Discrete(ranges) => ranges.iter().map(|range| range.n).sum(),
            _ => component.size(),
        }
    }

    /// Whether it changes with what it sees.
    pub fn is_adaptive(&self) -> bool {
        self.is_enabled && self.has_real_values
    }

    /// The moments of what it has seen.
    pub fn read_moments(&self) -> Result<Moments> {
        Moments::download(self.moments.view())
    }

    /// Each value's offset and scale in clamp((value − offset)·scale, ±clip), then that clip.
    pub fn read_transform(&self) -> Result<(Vec<f32>, Vec<f32>, f32)> {
        Ok((self.transform.rows(0..1).to_vec()?, self.transform.rows(1..2).to_vec()?, self.clip))
    }

    /// Includes more observations, given by a row of moments for each value.
    pub fn merge(&mut self, moments: View<ColumnMoments>) -> Result<()> {
        if !self.is_enabled {
            return Ok(());
        }
        ops::merge_moments(self.moments.view_mut(), moments, false)?;
        self.update_transform()
    }

    fn update_transform(&mut self) -> Result<()> {
        let arguments = (self.transform.view_mut().t(), self.moments.view());
        ops::launch(Domain::Rows(self.moments.shape().0), kernels::update_normalization, arguments)
    }

    /// Makes it encode as `other` does, which is on the same backend.
    pub(super) fn sync_from(&mut self, other: &Self) -> Result<()> {
        ops::copy(self.transform.view_mut(), other.transform.view())
    }

    /// Writes a row of `features` for each row of `values`.
    pub fn encode(&self, values: View, features: ViewMut) -> Result<()> {
        ops::encode_features(
            features,
            values,
            self.segments.view(),
            self.transform.view(),
            self.clip,
        )
    }
}
