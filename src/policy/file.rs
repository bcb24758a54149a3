//! The policy file: weights, normalisers and spaces in one safetensors file.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{ImageNormalizer, Moments, Normalizer, Policy, PolicySpec};
use crate::{
    Config, Result,
    archive::{self, Archive, Array},
    nn::{Graph, Network},
    ops::Backend,
};

const KIND: &str = "policy";

/// All of a policy but its matrices.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PolicyMetadata {
    /// The settings as TOML, which unlike JSON has infinity.
    config: String,
    #[serde(rename = "blueprint")]
    pub spec: PolicySpec,
    graph: Graph,
    moments: Moments,
    /// Each image normaliser's scale. Its offsets are among the matrices.
    #[serde(default, rename = "gains")]
    image_scales: Vec<f32>,
    returns: Moments,
    score: Option<f64>,
}

fn name_image_offsets(index: usize) -> String {
    format!("background.{index}")
}

impl Policy {
    /// The name of the last policy in a run directory.
    pub const FILE_NAME: &str = "policy.safetensors";

    /// Writes the policy to one self-contained file, which is replaced atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_scored(path, self.score)
    }

    pub(crate) fn save_scored(&self, path: &Path, score: Option<f64>) -> Result<()> {
        archive::write(
            path,
            KIND,
            &PolicyMetadata { score, ..self.read_metadata()? },
            &self.read_arrays()?,
        )
    }

    /// Reads a policy file, or the last policy of a run directory. Nothing that it names is run.
    pub fn load(path: &Path, backend: Backend) -> Result<Self> {
        let path = if path.is_dir() { &path.join(Self::FILE_NAME) } else { path };
        let (metadata, mut archive) = Archive::read(path, KIND)?;
        Self::from_archive(metadata, &mut archive, backend)
    }

    pub(crate) fn read_metadata(&self) -> Result<PolicyMetadata> {
        Ok(PolicyMetadata {
            config: toml::to_string(&self.config).expect("settings are made of TOML values"),
            spec: self.spec.clone(),
            graph: self.network.graph().clone(),
            moments: self.normalizer.read_moments()?,
            image_scales: self
                .image_normalizers
                .iter()
                .map(|normalizer| normalizer.scale)
                .collect(),
            returns: Moments::download(self.returns.view())?,
            score: self.score,
        })
    }

    pub(crate) fn read_arrays(&self) -> Result<Vec<Array>> {
        let layers = self.network.graph().layers.iter().zip(self.network.weights());
        let layers =
            layers.map(|(layer, weights)| Array::download(layer.name.clone(), weights.view()));
        let offsets = self.image_normalizers.iter().enumerate();
        let offsets = offsets.map(|(index, normalizer)| {
            Array::download(name_image_offsets(index), normalizer.offsets.view())
        });
        layers.chain(offsets).collect()
    }

    pub(crate) fn from_archive(
        metadata: PolicyMetadata,
        archive: &mut Archive,
        backend: Backend,
    ) -> Result<Self> {
        let PolicyMetadata { config, spec, graph, moments, image_scales, returns, score } =
            metadata;
        let config = Config::from_toml(&config, "its settings")
            .map_err(|cause| archive.corruption_error(cause))?;
        spec.validate(&graph).map_err(|cause| archive.corruption_error(cause))?;
        if !(moments.has_columns(spec.spaces.flat_observation_size())
            && returns.has_columns(1)
            && [0, spec.spaces.images().count()].contains(&image_scales.len()))
        {
            return Err(
                archive.corruption_error("the normaliser does not match the observation space")
            );
        }
        let weights = graph
            .layers
            .iter()
            .map(|layer| archive.take(&layer.name, (layer.fan_in() + 1, layer.width)));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let image_normalizers = image_scales.into_iter().zip(spec.spaces.images()).enumerate().map(
            |(index, (scale, (_, shape)))| {
                ImageNormalizer::new(
                    scale,
                    &archive.take(&name_image_offsets(index), (1, shape.size()))?,
                    backend,
                )
            },
        );
        Ok(Self {
            image_normalizers: image_normalizers.collect::<Result<_>>()?,
            normalizer: Normalizer::new(&spec.spaces, &config.env, &moments, backend)?,
            network: Network::with_weights(graph, backend, &weights)?,
            returns: returns.upload(backend)?,
            config,
            spec,
            score,
        })
    }
}
