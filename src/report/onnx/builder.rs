//! Builds an ONNX graph one operator at a time. Values are referenced by name.

use std::ops::Range;

use prost::Message;

use super::proto::{Attribute, FLOAT, Graph, INT64, Model, Node, OperatorSet, Tensor, ValueInfo};

const IR_VERSION: i64 = 8;
const OPSET: i64 = 17;

#[derive(Default)]
pub struct Builder(Graph);

impl Builder {
    pub fn add_input(&mut self, name: &str, element_type: i32, shape: &[usize]) -> String {
        self.0.input.push(ValueInfo::new_batched(name, element_type, shape));
        name.into()
    }

    pub fn add_output(&mut self, name: &str, value: &str, element_type: i32, shape: &[usize]) {
        self.reshape(value, shape);
        self.0.node.last_mut().expect("the reshape was added").output = name.into();
        self.0.output.push(ValueInfo::new_batched(name, element_type, shape));
    }

    pub fn add_node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        attribute: Vec<Attribute>,
    ) -> String {
        let output = format!("value{}", self.0.node.len());
        let input = inputs.iter().map(|&name| name.into()).collect();
        self.0.node.push(Node {
            input,
            output: output.clone(),
            op_type: op_type.into(),
            attribute,
        });
        output
    }

    fn add_constant(&mut self, data_type: i32, shape: &[usize], bytes: &[u8]) -> String {
        let name = format!("constant{}", self.0.initializer.len());
        let dims = shape.iter().map(|&dimension| dimension as i64).collect();
        self.0.initializer.push(Tensor {
            dims,
            data_type,
            name: name.clone(),
            raw_data: bytes.into(),
        });
        name
    }

    pub fn add_float_constant(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.add_constant(FLOAT, shape, bytemuck::cast_slice(values))
    }

    pub fn add_int_constant(&mut self, values: &[i64]) -> String {
        self.add_constant(INT64, &[values.len()], bytemuck::cast_slice(values))
    }

    /// Applies the binary operator `op_type` to `value` and a constant `row`, which is broadcast.
    pub fn apply_broadcast(&mut self, op_type: &str, value: &str, row: &[f32]) -> String {
        let row = self.add_float_constant(&[row.len()], row);
        self.add_node(op_type, &[value, &row], vec![])
    }

    pub fn cast(&mut self, value: &str, element_type: i32) -> String {
        self.add_node("Cast", &[value], vec![Attribute::int("to", element_type)])
    }

    /// Reshapes each sample of `value` to `shape`, keeping the batch dimension.
    pub fn reshape(&mut self, value: &str, shape: &[usize]) -> String {
        let shape = self.add_int_constant(
            &[0].into_iter()
                .chain(shape.iter().map(|&dimension| dimension as i64))
                .collect::<Vec<_>>(),
        );
        self.add_node("Reshape", &[value, &shape], vec![])
    }

    pub fn transpose(&mut self, value: &str, order: &[i64]) -> String {
        self.add_node("Transpose", &[value], vec![Attribute::ints("perm", order)])
    }

    pub fn slice_columns(&mut self, value: &str, columns: Range<usize>) -> String {
        let [start, end, axis] =
            [columns.start, columns.end, 1].map(|number| self.add_int_constant(&[number as i64]));
        self.add_node("Slice", &[value, &start, &end, &axis], vec![])
    }

    pub fn concat_columns(&mut self, values: &[String]) -> String {
        match values {
            [only] => only.clone(),
            _ => self.add_node(
                "Concat",
                &values.iter().map(String::as_str).collect::<Vec<_>>(),
                vec![Attribute::int("axis", 1)],
            ),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        let graph = Some(Graph { name: "policy".into(), ..self.0 });
        Model {
            ir_version: IR_VERSION,
            producer_name: "kronrl".into(),
            graph,
            opset_import: vec![OperatorSet { version: OPSET }],
        }
        .encode_to_vec()
    }
}
