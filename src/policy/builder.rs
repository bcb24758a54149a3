//! Builds the graph of layers that the settings describe.

use std::ops::Range;

use super::{
    Distribution, Head, PolicySpec,
    module_graph::{Input, resolve_module_graph},
    spec::{LayerSuffix, compute_input_widths},
};
use crate::{
    Result,
    config::{Config, HiddenUnits, ModuleSpec, Returns, Update},
    error::require,
    nn::{Graph, Layer, Node, Source, UnitKind},
    ops::ConvGeometry,
    spaces::Spaces,
};

/// Small initial weights make the initial policy nearly uniform.
const ACTION_INIT_GAIN: f32 = 0.01;

/// The attributes that a sequence of hidden layers shares.
#[derive(Clone, Copy)]
struct HiddenLayerOptions {
    units: UnitKind,
    exploration_probability: f32,
    frozen: bool,
}

struct GraphBuilder<'a> {
    config: &'a Config,
    spaces: &'a Spaces,
    graph: Graph,
}

pub(super) fn build_graph(config: &Config, spaces: &Spaces) -> Result<(PolicySpec, Graph)> {
    spaces.validate()?;
    let mut builder = GraphBuilder {
        config,
        spaces,
        graph: Graph { inputs: compute_input_widths(spaces), layers: Vec::new() },
    };
    let (coagent, widths) = (&config.coagent, &config.policy.net_arch);
    let deterministic = HiddenLayerOptions {
        units: UnitKind::Deterministic(config.policy_activation()),
        exploration_probability: 1.0,
        frozen: false,
    };

    let (heads, trunk) = if config.update == Update::Coagent && !coagent.modules.is_empty() {
        (builder.add_modules(&coagent.modules, deterministic)?, Vec::new())
    } else {
        let layer_options = match config.update {
            Update::Backprop => deterministic,
            Update::Coagent => {
                let spec =
                    ModuleSpec { distribution: Some(coagent.units), ..ModuleSpec::default() };
                builder.resolve_sampling_options(&spec, 1)
            }
        };
        let trunk = builder.add_trunk("policy", &config.policy_widths(), layer_options)?;
        (
            vec![builder.add_head(
                "policy",
                trunk.clone(),
                0..spaces.actions().len(),
                1.0,
                layer_options.exploration_probability,
            )],
            trunk,
        )
    };

    let mut value = None;
    if config.a2c.returns != Returns::Episodic {
        let widths = config.critic.net_arch.explicit_value().unwrap_or_else(|| widths.clone());
        let units = UnitKind::Deterministic(
            config.critic.activation.explicit_value().unwrap_or(config.policy.activation),
        );
        let sources = if config.shares_trunk() {
            trunk
        } else {
            builder.add_trunk("critic", &widths, HiddenLayerOptions { units, ..deterministic })?
        };
        value = Some(builder.graph.add(Layer::new(
            LayerSuffix::Value.format_layer_name("critic"),
            sources,
            1,
            UnitKind::Output,
        )));
    }
    builder.graph.validate()?;
    Ok((PolicySpec { spaces: spaces.clone(), heads, value }, builder.graph))
}

impl GraphBuilder<'_> {
    /// Adds the layers of `coagent.modules`, and returns the heads in action order.
    fn add_modules(
        &mut self,
        specs: &[ModuleSpec],
        deterministic: HiddenLayerOptions,
    ) -> Result<Vec<Head>> {
        let mut samples: Vec<Option<Source>> = vec![None; specs.len()];
        let mut heads = Vec::new();
        for module in resolve_module_graph(specs, self.spaces)? {
            let (spec, name) = (&specs[module.index], &specs[module.index].name);
            let inner_options = HiddenLayerOptions {
                frozen: module.actions.is_none() && self.config.coagent.freeze_hidden,
                ..deterministic
            };
            let mut sources = Vec::new();
            for input in module.inputs {
                sources.push(match input {
                    Input::Features(columns) => Source { node: Node::Input(0), columns },
                    Input::Image(image) => self.add_conv_layers(name, image, inner_options)?,
                    Input::Module(parent) => samples[parent].clone().expect("parents come first"),
                });
            }
            let sources = self.add_dense_layers(name, sources, &spec.layers, inner_options);
            let layer_options = self.resolve_sampling_options(spec, spec.options.unwrap_or(2));
            if let Some(actions) = module.actions {
                let head = self.add_head(
                    name,
                    sources,
                    actions,
                    spec.temperature.unwrap_or(1.0) as f32,
                    layer_options.exploration_probability,
                );
                let width = self.graph.layers[head.layer].width;
                let is_all_continuous =
                    head.log_std.is_some_and(|layer| self.graph.layers[layer].width == width);
                require!(
                    spec.temperature.is_none() || !is_all_continuous,
                    "`temperature` has no effect in module `{name}`, which has no discrete action"
                );
                heads.push(head);
            } else {
                let category_count =
                    if let UnitKind::Softmax { category_count, .. } = layer_options.units {
                        category_count
                    } else {
                        1
                    };
                let layer = Layer::new(
                    LayerSuffix::Sample.format_layer_name(name),
                    sources,
                    spec.size.unwrap_or(1) * category_count,
                    layer_options.units,
                );
                samples[module.index] = Some(self.add_hidden_layer(layer, layer_options));
            }
        }
        heads.sort_by_key(|head| head.actions.start);
        Ok(heads)
    }

    /// The options of a module's sampling layer, with defaults from `[coagent]`.
    fn resolve_sampling_options(
        &self,
        spec: &ModuleSpec,
        category_count: usize,
    ) -> HiddenLayerOptions {
        let coagent = &self.config.coagent;
        let units = match spec.distribution.unwrap_or(coagent.units) {
            HiddenUnits::Gaussian => UnitKind::Gaussian {
                activation: self.config.policy_activation(),
                sigma: spec.sigma.unwrap_or(coagent.sigma) as f32,
            },
            HiddenUnits::Bernoulli => UnitKind::Bernoulli,
            HiddenUnits::Softmax => UnitKind::Softmax {
                category_count,
                temperature: spec.temperature.unwrap_or(1.0) as f32,
            },
        };
        HiddenLayerOptions {
            units,
            exploration_probability: spec.epsilon.unwrap_or(coagent.epsilon) as f32,
            frozen: coagent.freeze_hidden,
        }
    }

    /// Adds convolutions for each image, then dense layers on their outputs and the features.
    fn add_trunk(
        &mut self,
        name: &str,
        widths: &[usize],
        layer_options: HiddenLayerOptions,
    ) -> Result<Vec<Source>> {
        let mut sources = Vec::new();
        for image in 0..self.spaces.images().count() {
            sources.push(self.add_conv_layers(name, image, layer_options)?);
        }
        sources.extend(
            Some(self.graph.select_all_columns(Node::Input(0)))
                .filter(|features| !features.columns.is_empty()),
        );
        Ok(self.add_dense_layers(name, sources, widths, layer_options))
    }

    fn add_dense_layers(
        &mut self,
        name: &str,
        mut sources: Vec<Source>,
        widths: &[usize],
        layer_options: HiddenLayerOptions,
    ) -> Vec<Source> {
        for (index, &width) in widths.iter().enumerate() {
            sources = vec![self.add_hidden_layer(
                Layer::new(format!("{name}.hidden{index}"), sources, width, layer_options.units),
                layer_options,
            )];
        }
        sources
    }

    fn add_conv_layers(
        &mut self,
        name: &str,
        image: usize,
        layer_options: HiddenLayerOptions,
    ) -> Result<Source> {
        let (_, mut shape) = self.spaces.images().nth(image).expect("the image was counted");
        let mut sources = self.graph.select_all_columns(Node::Input(1 + image));
        let image_suffix = if image == 0 { String::new() } else { format!("_image{image}") };
        for (index, &[channels, kernel, stride]) in
            self.config.policy.conv.layers(shape.height.min(shape.width)).iter().enumerate()
        {
            let geometry = ConvGeometry { image: shape, kernel, stride };
            require!(
                geometry.has_output(),
                "convolution {} of `policy.conv` has a kernel of {kernel}, but its input is only {} × {}",
                index + 1,
                shape.height,
                shape.width
            );
            shape = geometry.output(channels);
            let layer = Layer::new(
                format!("{name}.conv{index}{image_suffix}"),
                vec![sources],
                channels,
                layer_options.units,
            );
            sources = self
                .add_hidden_layer(Layer { convolution: Some(geometry), ..layer }, layer_options);
        }
        Ok(sources)
    }

    fn add_hidden_layer(
        &mut self,
        layer: Layer,
        HiddenLayerOptions { exploration_probability, frozen, .. }: HiddenLayerOptions,
    ) -> Source {
        let index = self.graph.add(Layer { exploration_probability, frozen, ..layer });
        self.graph.select_all_columns(Node::Layer(index))
    }

    fn add_head(
        &mut self,
        name: &str,
        inputs: Vec<Source>,
        actions: Range<usize>,
        temperature: f32,
        exploration_probability: f32,
    ) -> Head {
        let mut head = Head {
            layer: self.graph.layers.len(),
            log_std: None,
            actions,
            temperature,
            exploration_probability,
        };
        let distribution = Distribution::new(self.spaces, &head);
        let layer = Layer::new(
            LayerSuffix::Action.format_layer_name(name),
            inputs,
            distribution.width(),
            UnitKind::Output,
        );
        self.graph.add(Layer { init_gain: ACTION_INIT_GAIN, ..layer });
        head.log_std = (distribution.continuous_count() > 0).then(|| {
            self.graph.add(Layer::new(
                LayerSuffix::LogStd.format_layer_name(name),
                vec![],
                distribution.continuous_count(),
                UnitKind::Output,
            ))
        });
        head
    }
}
