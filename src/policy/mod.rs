//! A policy: a graph of modules from observations to actions, and its critic. No optimizer here.
//!
//! Under backprop, one module holds all the policy's layers. Under coagents, each layer is a
//! module. Either way, every module ascends advantage × ∇ log P(its sample | its input).

mod builder;
mod distribution;
mod file;
mod image_normalizer;
mod module_graph;
mod normalizer;
mod predictor;
mod runner;
mod spec;

pub use distribution::Distribution;
pub(crate) use file::PolicyMetadata;
pub use image_normalizer::ImageNormalizer;
pub use normalizer::{Moments, Normalizer};
pub use predictor::Predictor;
pub use runner::{ActionSelection, LossGradients, PolicyRunner};
pub use spec::{Head, Module, PolicySpec, Role};

use crate::{
    Result,
    config::{Config, Update},
    error::require,
    nn::Network,
    ops::{self, Backend, ColumnMoments, Matrix},
    spaces::{ObservationKind, Spaces},
};

/// Everything that is needed to act: spaces, normalisers and weights.
#[derive(Debug)]
pub struct Policy {
    /// The settings that it was trained with, less those that only concern one run of them.
    pub config: Config,
    /// What its layers are for.
    pub spec: PolicySpec,
    /// From raw observations to the network's features.
    pub normalizer: Normalizer,
    /// One for each image, once a first batch has been seen, if observations are normalised.
    pub image_normalizers: Vec<ImageNormalizer>,
    /// The layers of all its modules and of the critic.
    pub network: Network,
    /// One element: the moments of the discounted return, which set the unit of the critic's values.
    pub returns: Matrix<ColumnMoments>,
    /// Its mean return in an evaluation, if it was saved for having the best one.
    pub score: Option<f64>,
}

impl Policy {
    /// An untrained policy, as `config` describes it.
    pub fn new(config: &Config, spaces: &Spaces, backend: Backend) -> Result<Self> {
        let (spec, graph) = PolicySpec::new(config, spaces)?;
        let mut network = Network::new(graph, backend, config.seed)?;
        let log_std = match config.update {
            Update::Backprop => config.backprop.log_std_init,
            Update::Coagent => config.coagent.log_std_init,
        };
        for layer in spec.heads.iter().filter_map(|head| head.log_std) {
            ops::fill(network.weights_mut()[layer].view_mut(), log_std as f32)?;
        }
        Ok(Self {
            config: config.without_run_options(),
            spec,
            normalizer: Normalizer::new(
                spaces,
                &config.env,
                &Moments::new(spaces.flat_observation_size()),
                backend,
            )?,
            image_normalizers: Vec::new(),
            network,
            returns: Matrix::zeros(backend, 1, 1)?,
            score: None,
        })
    }

    /// The same policy in other memory.
    pub fn copy_to(&self, backend: Backend) -> Result<Self> {
        let mut network = Network::with_weights(
            self.network.graph().clone(),
            backend,
            &self.network.weight_values()?,
        )?;
        network.set_precision(self.network.precision());
        Ok(Self {
            config: self.config.clone(),
            spec: self.spec.clone(),
            normalizer: Normalizer::new(
                self.spaces(),
                &self.config.env,
                &self.normalizer.read_moments()?,
                backend,
            )?,
            image_normalizers: ImageNormalizer::copy_all(&self.image_normalizers, backend)?,
            network,
            returns: self.returns.copy_to(backend)?,
            score: self.score,
        })
    }

    /// Makes a copy act as `original` now does. Both are on the same backend.
    pub(crate) fn sync_from(&mut self, original: &Self) -> Result<()> {
        self.normalizer.sync_from(&original.normalizer)?;
        if self.image_normalizers.is_empty() {
            self.image_normalizers =
                ImageNormalizer::copy_all(&original.image_normalizers, self.network.backend())?;
        }
        self.network.set_noise_scale(original.network.graph(), 1.0);
        let mut pairs = self.network.weights_mut().iter_mut().zip(original.network.weights());
        pairs.try_for_each(|(own, weights)| ops::copy(own.view_mut(), weights.view()))
    }

    /// Loads the weights and normalisers of a policy with the same spaces and layers.
    ///
    /// The update rule may differ. A critic of another shape is left unchanged.
    pub fn load_weights_from(&mut self, other: &Self) -> Result<()> {
        require!(
            self.spaces() == other.spaces(),
            "it was trained on `{}`, whose spaces differ",
            other.config.env.id
        );
        require!(
            self.config.env.norm_obs == other.config.env.norm_obs,
            "it was trained with `env.norm_obs` = {}",
            other.config.env.norm_obs
        );
        let [actor, other_actor] = [&*self, other].map(|policy| {
            policy.describe_layers(&policy.spec.find_action_layers(policy.network.graph()))
        });
        require!(
            actor == other_actor,
            "its layers are {other_actor}, and this run's are {actor}\n  set `policy.net_arch` and `policy.activation` to match"
        );
        let [critic, other_critic] = [&*self, other].map(|policy| {
            policy.describe_layers(&policy.network.graph().collect_dependencies(policy.spec.value))
        });

        let (graph, backend) = (self.network.graph().clone(), self.network.backend());
        let mut layers = self.spec.find_action_layers(&graph);
        layers
            .extend(graph.collect_dependencies(self.spec.value.filter(|_| critic == other_critic)));
        for (layer, weights) in
            other.network.graph().layers.iter().zip(other.network.weight_values()?)
        {
            if let Some(&own) = layers.iter().find(|&&own| graph.layers[own].name == layer.name) {
                self.network.weights_mut()[own].view_mut().upload(&weights)?;
            }
        }
        self.normalizer = Normalizer::new(
            self.spaces(),
            &self.config.env,
            &other.normalizer.read_moments()?,
            backend,
        )?;
        self.image_normalizers = ImageNormalizer::copy_all(&other.image_normalizers, backend)?;
        self.returns = other.returns.copy_to(backend)?;
        Ok(())
    }

    /// The names, shapes and activations of these layers.
    fn describe_layers(&self, layers: &[usize]) -> String {
        let describe = |&index: &usize| {
            let layer = &self.network.graph().layers[index];
            let activation = layer
                .units
                .activation()
                .map(|f| format!(" {f:?}").to_lowercase())
                .unwrap_or_default();
            format!("{} {}×{}{activation}", layer.name, layer.fan_in(), layer.output_count())
        };
        format!("[{}]", layers.iter().map(describe).collect::<Vec<_>>().join(", "))
    }

    /// The layers that the value depends on and the action does not.
    pub(crate) fn list_critic_only_layers(&self) -> Vec<usize> {
        let graph = self.network.graph();
        let (action_layers, mut layers) =
            (self.spec.find_action_layers(graph), graph.collect_dependencies(self.spec.value));
        layers.retain(|layer| !action_layers.contains(layer));
        layers
    }

    /// Whether it is to normalise images, and has yet to see some.
    pub fn lacks_image_normalizers(&self) -> bool {
        self.config.env.norm_obs && self.image_normalizers.len() < self.spaces().images().count()
    }

    /// Fits each image's normaliser. `read_samples` gives some raw images, by their index.
    pub(crate) fn fit_image_normalizers(
        &mut self,
        read_samples: impl Fn(usize) -> Result<Vec<u8>>,
    ) -> Result<()> {
        for (index, (image, shape)) in self.spec.spaces.images().enumerate() {
            let ObservationKind::Image { channels_first, max } = image.kind else { continue };
            let (mut samples, area) = (read_samples(index)?, shape.height * shape.width);
            for sample in samples.chunks_exact_mut(shape.size()).filter(|_| channels_first) {
                let planes = sample.to_vec();
                for (index, byte) in sample.iter_mut().enumerate() {
                    *byte = planes[index % shape.channels * area + index / shape.channels];
                }
            }
            self.image_normalizers.push(ImageNormalizer::fit(
                &samples,
                shape.size(),
                max,
                self.network.backend(),
            )?);
        }
        Ok(())
    }

    /// Its observation and action spaces.
    pub fn spaces(&self) -> &Spaces {
        &self.spec.spaces
    }
}
