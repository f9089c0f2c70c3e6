//! Recurrent layers: one product for all steps' inputs, then the steps.

use tindra_backend::Step;
use tindra_ir::op::{self, Cell, Direction};
use tindra_ir::{DType, Dim, NodeId, Tensor};

use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::convert::{is_float, is_integer};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::function::Function;
use crate::kernels::gemm::WeightMatrix;
use crate::kernels::matmul::Linear;
use crate::kernels::recurrent::{Recurrent, RecurrentDirection};

impl Lowering<'_, '_> {
    pub fn lower_recurrent(&mut self, layer: &op::Recurrent, node: NodeId) -> Lowered {
        let (graph, operands, results) = (
            self.graph,
            self.graph.operands(node),
            self.graph.results(node),
        );
        let is_usual = matches!(
            layer.cell,
            Cell::Rnn | Cell::Gru { .. } | Cell::Lstm { coupled: false }
        ) && operands.len() == 4 + results.len()
            && layer
                .activations
                .iter()
                .all(|&op| Function::Unary(op).is_supported())
            && layer.clip.is_none_or(|bound| bound >= 0.0);
        let lengths_dtype = graph.fact(operands[4]).dtype();
        let is_packable = |k: usize| {
            self.is_constant(operands[k]) && !self.shape(operands[k]).iter().any(|size| size.is(0))
        };
        if !is_usual
            || !is_float(graph.fact(operands[0]).dtype())
            || !is_integer(lengths_dtype)
            || !(1..4).all(is_packable)
        {
            return Ok(false);
        }
        let size = |k: usize, axis: usize| {
            self.shape(operands[k])[axis]
                .size()
                .expect("a constant has a fixed shape")
        };
        let (directions, width, features, hidden) =
            (size(1, 0), size(1, 1), size(1, 2), size(2, 2));
        let transposed = |k_len: usize, columns: usize| WeightMatrix {
            groups: 1,
            k_len,
            columns,
            transposed_taps: Some(1),
            is_for_winograd: false,
        };
        // A GRU's last gate keeps its recurrent part apart.
        let plain = if matches!(layer.cell, Cell::Gru { .. }) {
            2 * hidden
        } else {
            width
        };

        let constants = &mut self.compiler.constants;
        let (recurrence, biases) = (
            constants.floats(graph, operands[2])?,
            constants.floats(graph, operands[3])?,
        );
        let weights =
            constants.weights(graph, operands[1], transposed(features, directions * width))?;
        let (mut per_direction, mut bias) = (Vec::new(), Vec::new());
        for (direction, activations) in layer
            .activations
            .chunks(layer.activations.len() / directions)
            .enumerate()
        {
            let (of_input, of_state) = biases[direction * 2 * width..][..2 * width].split_at(width);
            bias.extend(
                (0..width).map(|k| of_input[k] + if k < plain { of_state[k] } else { 0.0 }),
            );
            let mut pack = |first: usize, count: usize| {
                let rows = Tensor::vector(
                    recurrence[(direction * width + first) * hidden..][..count * hidden].to_vec(),
                );
                constants
                    .packer
                    .pack(&rows.into(), transposed(hidden, count))
            };
            let (weights, last) = (
                pack(0, plain)?,
                (plain < width).then(|| pack(plain, hidden)).transpose()?,
            );
            let candidate = last
                .map(|last| {
                    constants
                        .packer
                        .store
                        .copy(&of_state[plain..])
                        .map(|bias| (last, bias))
                })
                .transpose()?;
            let is_reversed = direction == 1 || layer.direction == Direction::Reverse;
            per_direction.push(RecurrentDirection {
                is_reversed,
                weights,
                candidate,
                activations: activations.to_vec(),
            });
        }

        let (input, history) = (self.view(operands[0])?, self.shape(results[0]));
        let state_shape: [Dim; 3] = [directions.into(), history[2].clone(), hidden.into()];
        let mut expect_shape = |shape: &[Dim], wanted: &[Dim]| {
            shape
                .iter()
                .zip(wanted)
                .for_each(|(a, b)| self.expect_equal(a, b))
        };
        let shape_of = |value| graph.fact(value).shape().unwrap_or_default();
        expect_shape(
            &input.shape,
            &[history[0].clone(), history[2].clone(), features.into()],
        );
        expect_shape(shape_of(operands[4]), &history[2..3]);
        expect_shape(&history[1..], &state_shape);
        operands[5..]
            .iter()
            .chain(&results[1..])
            .for_each(|&state| expect_shape(shape_of(state), &state_shape));

        let inputs = vec![
            self.fitted(&input, DType::F32, View::as_rows)?,
            self.stored(&bias)?,
        ];
        let gates = self.fresh(
            DType::F32,
            &[inputs[0].shape[0].clone(), (directions * width).into()],
            &[0, 1],
        );
        let epilogue = Epilogue {
            has_bias: true,
            ..Epilogue::default()
        };
        self.emit(
            "MatMul+Add",
            Linear {
                parts: vec![(weights, epilogue)],
            },
            inputs,
            gates.clone(),
        );
        let mut inputs = vec![gates, self.as_written(operands[4])?];
        for &state in &operands[5..] {
            let view = self.view(state)?;
            inputs.push(self.fitted(&view, DType::F32, |view| {
                view.is_row_major().then(|| view.clone())
            })?);
        }
        let outputs = results
            .iter()
            .map(|&result| {
                self.allocate(
                    result,
                    DType::F32,
                    &row_major(shape_of(result).len()),
                    &View::is_row_major,
                )
            })
            .collect();
        let kernel = Recurrent {
            cell: layer.cell,
            clip: layer.clip,
            lengths_dtype,
            per_direction,
        };
        self.draft.push(
            Step::new(layer.cell.name(), self.label()),
            Box::new(kernel),
            inputs,
            outputs,
        );
        Ok(true)
    }
}
