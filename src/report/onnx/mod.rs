//! Exports a policy's deterministic action as an ONNX graph, from raw observation to clipped action.
//!
//! The input is `observation` and the output `action`, batch first. A Dict or Tuple space has one
//! for each component, such as `observation.position`. A masked policy also takes `action_mask`.

mod builder;
mod proto;

use std::path::Path;

use self::{
    builder::Builder,
    proto::{Attribute, BOOL, FLOAT, INT64, UINT8},
};
use crate::{
    Error, Policy, Result,
    archive::write_atomically,
    nn::{Layer, Node, UnitKind},
    ops::{Activation, ConvGeometry},
    spaces::{ActionKind, ImageShape, ObservationKind, compute_action_scale},
};

/// Writes the graph to `path`.
pub fn export(policy: &Policy, path: &Path) -> Result<()> {
    let graph = policy.network.graph();
    let mut onnx = Builder::default();
    let mut inputs = add_observation_encoder(&mut onnx, policy)?;
    for (image, normalizer) in inputs[1..].iter_mut().zip(&policy.image_normalizers) {
        let scaled = onnx.apply_broadcast("Mul", image, &[normalizer.scale]);
        *image = onnx.apply_broadcast("Add", &scaled, &normalizer.offsets.to_vec()?);
    }
    let mut outputs = vec![String::new(); graph.layers.len()];
    for index in graph.collect_dependencies(policy.spec.heads.iter().map(|head| head.layer)) {
        let layer = &graph.layers[index];
        let sources = layer.inputs.iter().map(|source| {
            let node_output = match source.node {
                Node::Input(input) => &inputs[input],
                Node::Layer(layer) => &outputs[layer],
            };
            if *source == graph.select_all_columns(source.node) {
                node_output.clone()
            } else {
                onnx.slice_columns(node_output, source.columns.clone())
            }
        });
        let sources: Vec<String> = sources.collect();
        let x = onnx.concat_columns(&sources);
        outputs[index] =
            add_layer(&mut onnx, layer, &x, &policy.network.weights()[index].to_vec()?);
    }
    let heads: Vec<String> =
        policy.spec.heads.iter().map(|head| outputs[head.layer].clone()).collect();
    let heads = onnx.concat_columns(&heads);
    add_action_decoder(&mut onnx, policy, &heads);

    let bytes = onnx.finish();
    if bytes.len() > i32::MAX as usize {
        return Err(Error::file(path, "would be larger than ONNX's limit of 2 GB"));
    }
    write_atomically(path, &bytes)
}

fn format_tensor_name(prefix: &str, component: &str) -> String {
    if component.is_empty() { prefix.into() } else { format!("{prefix}.{component}") }
}

/// Declares the graph's inputs, and returns the network's inputs: the features, then each flattened
/// image.
fn add_observation_encoder(onnx: &mut Builder, policy: &Policy) -> Result<Vec<String>> {
    let (shift, scale, clip) = policy.normalizer.read_transform()?;
    let (mut features, mut images, mut column) = (Vec::new(), Vec::new(), 0);
    for component in &policy.spaces().observation {
        let (name, size) = (format_tensor_name("observation", &component.name), component.size());
        match &component.kind {
            ObservationKind::Real => {
                let raw = onnx.add_input(&name, FLOAT, &component.shape);
                let mut value = onnx.reshape(&raw, &[size]);
                for (op, row) in [
                    ("Sub", &shift[column..][..size]),
                    ("Mul", &scale[column..][..size]),
                    ("Max", &[-clip]),
                    ("Min", &[clip]),
                ] {
                    value = onnx.apply_broadcast(op, &value, row);
                }
                features.push(value);
                column += size;
            }
            ObservationKind::Discrete(ranges) => {
                // One-hot encoding: repeat each value once for each category, and compare.
                let categories = (0..).zip(ranges).flat_map(|(index, range)| {
                    (0..range.n as i64).map(move |category| (index, range.start + category))
                });
                let (indices, categories): (Vec<i64>, Vec<i64>) = categories.unzip();
                let raw = onnx.add_input(&name, INT64, &component.shape);
                let (flat, indices, categories) = (
                    onnx.reshape(&raw, &[size]),
                    onnx.add_int_constant(&indices),
                    onnx.add_int_constant(&categories),
                );
                let repeated =
                    onnx.add_node("Gather", &[&flat, &indices], vec![Attribute::int("axis", 1)]);
                let one_hot = onnx.add_node("Equal", &[&repeated, &categories], vec![]);
                features.push(onnx.cast(&one_hot, FLOAT));
                column += size;
            }
            &ObservationKind::Image { channels_first, max } => {
                let raw = onnx.add_input(&name, UINT8, &component.shape);
                let value = onnx.cast(&raw, FLOAT);
                let mut value = onnx.apply_broadcast("Mul", &value, &[f32::from(max).recip()]);
                if channels_first && component.shape.len() == 3 {
                    value = onnx.transpose(&value, &[0, 2, 3, 1]);
                }
                images.push(onnx.reshape(&value, &[size]));
            }
        }
    }
    let features = if features.is_empty() { String::new() } else { onnx.concat_columns(&features) };
    Ok([vec![features], images].concat())
}

/// Adds one layer. Stochastic units output their mean.
fn add_layer(onnx: &mut Builder, layer: &Layer, x: &str, weights: &[f32]) -> String {
    let (weights, bias) = weights.split_at(layer.fan_in() * layer.width);
    let bias = onnx.add_float_constant(&[layer.width], bias);
    let z = if let Some(ConvGeometry {
        image: ImageShape { height, width, channels },
        kernel,
        stride,
    }) = layer.convolution
    {
        let image = onnx.reshape(x, &[height, width, channels]);
        let image = onnx.transpose(&image, &[0, 3, 1, 2]);
        let weights = onnx.add_float_constant(&[kernel, kernel, channels, layer.width], weights);
        let weights = onnx.transpose(&weights, &[3, 2, 0, 1]);
        let z = onnx.add_node(
            "Conv",
            &[&image, &weights, &bias],
            vec![Attribute::ints("strides", &[stride as i64; 2])],
        );
        let z = onnx.transpose(&z, &[0, 2, 3, 1]);
        onnx.reshape(&z, &[layer.output_count()])
    } else {
        let weights = onnx.add_float_constant(&[layer.fan_in(), layer.width], weights);
        onnx.add_node("Gemm", &[x, &weights, &bias], vec![])
    };
    match (layer.units, layer.units.activation()) {
        (UnitKind::Softmax { category_count, temperature }, _) => {
            let groups = onnx.reshape(&z, &[layer.output_count() / category_count, category_count]);
            let logits = onnx.apply_broadcast("Div", &groups, &[temperature]);
            let probabilities = onnx.add_node("Softmax", &[&logits], vec![]);
            onnx.reshape(&probabilities, &[layer.output_count()])
        }
        (_, Some(Activation::Tanh)) => onnx.add_node("Tanh", &[&z], vec![]),
        (_, Some(Activation::Relu)) => onnx.add_node("Relu", &[&z], vec![]),
        (_, None) => z,
    }
}

/// Declares the graph's outputs. `heads` has a logit for each category and a mean for each
/// continuous action, in order.
fn add_action_decoder(onnx: &mut Builder, policy: &Policy, heads: &str) {
    let spaces = policy.spaces();
    let mask = spaces.masked.then(|| onnx.add_input("action_mask", BOOL, &[spaces.mask_size()]));
    let (mut column, mut category) = (0, 0);
    for component in &spaces.action {
        let name = format_tensor_name("action", &component.name);
        match &component.kind {
            ActionKind::Real(bounds) => {
                let (center, half_width): (Vec<f32>, Vec<f32>) =
                    bounds.iter().copied().map(compute_action_scale).unzip();
                let (low, high) = bounds.iter().copied().unzip();
                let mut value = onnx.slice_columns(heads, column..column + bounds.len());
                for (op, row) in [("Mul", half_width), ("Add", center), ("Max", low), ("Min", high)]
                {
                    value = onnx.apply_broadcast(op, &value, &row);
                }
                onnx.add_output(&name, &value, FLOAT, &component.shape);
                column += bounds.len();
            }
            ActionKind::Discrete(ranges) => {
                let mut actions = Vec::new();
                for range in ranges {
                    let mut logits = onnx.slice_columns(heads, column..column + range.n);
                    if let Some(mask) = &mask {
                        let (allowed, masked_logit) = (
                            onnx.slice_columns(mask, category..category + range.n),
                            onnx.add_float_constant(&[], &[f32::NEG_INFINITY]),
                        );
                        logits =
                            onnx.add_node("Where", &[&allowed, &logits, &masked_logit], vec![]);
                    }
                    let (argmax, start) = (
                        onnx.add_node("ArgMax", &[&logits], vec![Attribute::int("axis", 1)]),
                        onnx.add_int_constant(&[range.start]),
                    );
                    actions.push(onnx.add_node("Add", &[&argmax, &start], vec![]));
                    (column, category) = (column + range.n, category + range.n);
                }
                let value = onnx.concat_columns(&actions);
                onnx.add_output(&name, &value, INT64, &component.shape);
            }
        }
    }
}
