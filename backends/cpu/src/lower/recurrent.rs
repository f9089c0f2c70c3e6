//! Recurrent layers. One GEMM multiplies the inputs of all time steps, and a second kernel then
//! goes through time.

use tindra_backend::Result;
use tindra_ir::op::{self, BinaryOp, Cell, Direction};
use tindra_ir::{DType, Dim, NodeId, Tensor, ValueId};

use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::convert::{is_float, is_integer};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::function::Function;
use crate::kernels::gemm::{Packer, WeightMatrix, Weights};
use crate::kernels::matmul::Linear;
use crate::kernels::recurrent::{Recurrent, RecurrentDirection};
use crate::memory::StoreBlock;

/// The fixed sizes of a recurrent layer.
struct LayerSizes {
    directions: usize,
    /// The length of one time step's input.
    features: usize,
    /// The length of the state, and of each gate.
    hidden: usize,
    /// The length of all of one direction's gates together.
    gates: usize,
    /// The length of the first gates, which add the input's and the state's products as they are.
    /// Those are all but a GRU's last, whose state product is multiplied by another gate first.
    plain_gates: usize,
}

/// Whether the kernel has this cell, its activations and its clipping.
fn has_kernel(layer: &op::Recurrent) -> bool {
    matches!(layer.cell, Cell::Rnn | Cell::Gru { .. } | Cell::Lstm { .. })
        && layer
            .activations
            .iter()
            .all(|&op| Function::Unary(op).is_supported())
        && layer.clip.is_none_or(|bound| bound >= 0.0)
}

/// Weights that are stored as `[columns, k_len]`.
fn transposed_matrix(k_len: usize, columns: usize) -> WeightMatrix {
    WeightMatrix {
        groups: 1,
        k_len,
        columns,
        transposed_taps: Some(1),
        is_for_winograd: false,
    }
}

/// Packs some rows of the recurrence weights, each of which multiplies a state of length `hidden`.
fn pack_rows(packer: &mut Packer<'_>, rows: &[f32], hidden: usize) -> Result<Weights> {
    let matrix = transposed_matrix(hidden, rows.len() / hidden);
    packer.pack(&Tensor::vector(rows.to_vec()).into(), matrix)
}

/// The bias for the inputs' GEMM, from the layer's `[directions, 2 * gates]`, which has one half
/// for the input and one for the state. For the plain gates, the two can be added at once.
fn input_bias(bias: &[f32], sizes: &LayerSizes) -> Vec<f32> {
    let mut sums = Vec::new();
    for of_direction in bias.chunks(2 * sizes.gates) {
        let (of_input, of_state) = of_direction.split_at(sizes.gates);
        for k in 0..sizes.gates {
            let state_term = if k < sizes.plain_gates {
                of_state[k]
            } else {
                0.0
            };
            sums.push(of_input[k] + state_term);
        }
    }
    sums
}

/// One direction of a layer, without a GRU's last gate or peepholes.
fn plain_direction(
    layer: &op::Recurrent,
    direction: usize,
    weights: Weights,
) -> RecurrentDirection {
    let each = layer.activations.len() / layer.direction.count();
    RecurrentDirection {
        is_reversed: direction == 1 || layer.direction == Direction::Reverse,
        weights,
        candidate: None,
        peepholes: None,
        activations: layer.activations[direction * each..][..each].to_vec(),
    }
}

/// Packs what each direction needs at every time step, from the layer's `recurrence` weights,
/// `[directions, gates, hidden]`, and its `bias`, `[directions, 2 * gates]`.
fn pack_directions(
    packer: &mut Packer<'_>,
    layer: &op::Recurrent,
    sizes: &LayerSizes,
    recurrence: &[f32],
    bias: &[f32],
    peepholes: Option<&[f32]>,
) -> Result<Vec<RecurrentDirection>> {
    let &LayerSizes {
        directions,
        hidden,
        gates,
        plain_gates,
        ..
    } = sizes;
    let mut packed = Vec::new();
    for direction in 0..directions {
        let rows = &recurrence[direction * gates * hidden..][..gates * hidden];
        let (plain_rows, candidate_rows) = rows.split_at(plain_gates * hidden);
        let weights = pack_rows(packer, plain_rows, hidden)?;

        // A GRU's last gate has its own weights, and keeps the state's half of its bias.
        let mut candidate = None;
        if plain_gates < gates {
            let state_bias = &bias[(2 * direction + 1) * gates..][..gates];
            let weights = pack_rows(packer, candidate_rows, hidden)?;
            candidate = Some((weights, packer.store.copy(&state_bias[plain_gates..])?));
        }
        let peepholes = peepholes.map(|all| {
            packer
                .store
                .copy(&all[direction * 3 * hidden..][..3 * hidden])
        });
        packed.push(RecurrentDirection {
            candidate,
            peepholes: peepholes.transpose()?,
            ..plain_direction(layer, direction, weights)
        });
    }
    Ok(packed)
}

impl Lowering<'_, '_> {
    pub fn lower_recurrent(&mut self, layer: &op::Recurrent, node: NodeId) -> Lowered {
        let graph = self.graph;
        let &[x, weights, recurrence, bias, lengths, ref rest @ ..] = graph.operands(node) else {
            return Ok(false);
        };
        // The results are the history and the last states. One operand more would be peepholes.
        let results = graph.results(node);
        let (states, peepholes) = rest.split_at(results.len() - 1);
        let peepholes = peepholes.first().copied();
        let lengths_dtype = graph.fact(lengths).dtype();
        let has_usual_types = is_float(graph.fact(x).dtype()) && is_integer(lengths_dtype);
        let is_empty = |value| self.fixed_shape(value).contains(&0);
        if !has_kernel(layer) || !has_usual_types || [weights, recurrence].into_iter().any(is_empty)
        {
            return Ok(false);
        }

        // Pack the weights: now if they are constants, and otherwise in steps of each request.
        let sizes = self.layer_sizes(layer, weights, recurrence);
        let all_gates = sizes.directions * sizes.gates;
        let input_matrix = transposed_matrix(sizes.features, all_gates);
        let mut input_blocks = Vec::new();
        let weights = if self.is_constant(weights) {
            self.compiler
                .constants
                .weights(graph, weights, input_matrix)?
        } else {
            let weights = self.view(weights)?;
            self.pack_computed(&weights, input_matrix, &mut input_blocks)?
        };
        let mut state_blocks = Vec::new();
        let mut parameters = [recurrence, bias].into_iter().chain(peepholes);
        let (per_direction, bias) = if parameters.all(|value| self.is_constant(value)) {
            let constants = &mut self.compiler.constants;
            let recurrence = constants.floats(graph, recurrence)?;
            let bias = constants.floats(graph, bias)?;
            let peepholes = peepholes
                .map(|value| constants.floats(graph, value))
                .transpose()?;
            let packer = &mut constants.packer;
            let packed = pack_directions(
                packer,
                layer,
                &sizes,
                &recurrence,
                &bias,
                peepholes.as_deref(),
            )?;
            (packed, self.new_constant(&input_bias(&bias, &sizes))?)
        } else {
            let parameters = (recurrence, bias, peepholes);
            let packed = self.computed_directions(layer, &sizes, parameters, &mut state_blocks)?;
            (packed, self.computed_input_bias(bias, &sizes)?)
        };

        let x = self.view(x)?;
        self.expect_recurrent_shapes(&sizes, &x, lengths, states, results);

        // The first step computes the inputs' share of all gates, for all time steps.
        let rows = self.fit_or_copy(&x, DType::F32, View::as_rows)?;
        let gates = self.new_buffer(
            DType::F32,
            &[rows.shape[0].clone(), all_gates.into()],
            &[0, 1],
        );
        let epilogue = Epilogue {
            has_bias: true,
            ..Epilogue::default()
        };
        let gemm = Linear {
            parts: vec![(weights, epilogue)],
        };
        self.emit_weighted(
            "MatMul+Add",
            gemm,
            input_blocks,
            vec![rows, bias],
            vec![gates.clone()],
        );

        // The second goes through time.
        let mut inputs = vec![gates, self.plain_view(lengths)?];
        for &state in states {
            inputs.push(self.row_major_view(state, DType::F32)?);
        }
        let mut outputs = Vec::new();
        for &result in results {
            let order = row_major(self.shape(result).len());
            outputs.push(self.allocate(result, DType::F32, &order, &View::is_row_major));
        }
        let kernel = Recurrent {
            cell: layer.cell,
            clip: layer.clip,
            lengths_dtype,
            per_direction,
        };
        self.emit_weighted(layer.cell.name(), kernel, state_blocks, inputs, outputs);
        Ok(true)
    }

    /// As [`pack_directions`], for the `recurrence`, the bias and the peepholes if some are
    /// computed. It lists their `blocks` in the order that the kernel borrows them.
    fn computed_directions(
        &mut self,
        layer: &op::Recurrent,
        sizes: &LayerSizes,
        (recurrence, bias, peepholes): (ValueId, ValueId, Option<ValueId>),
        blocks: &mut Vec<View>,
    ) -> Result<Vec<RecurrentDirection>> {
        let &LayerSizes {
            directions,
            hidden,
            gates,
            plain_gates,
            ..
        } = sizes;
        let recurrence = self.view(recurrence)?;
        let bias = self.row_major_view(bias, DType::F32)?;
        let peepholes = peepholes
            .map(|value| self.row_major_view(value, DType::F32))
            .transpose()?;
        if let Some(peepholes) = &peepholes {
            self.expect_shape(&peepholes.shape, &[directions.into(), (3 * hidden).into()]);
        }

        let mut packed = Vec::new();
        for direction in 0..directions {
            let part = |view: &View, start: usize, count: usize| {
                let own = view.clone().slice(0, &direction.into(), &1.into());
                own.slice(1, &start.into(), &count.into())
            };
            let matrix = transposed_matrix(hidden, plain_gates);
            let weights = self.pack_computed(&part(&recurrence, 0, plain_gates), matrix, blocks)?;
            let mut parameters = plain_direction(layer, direction, weights);
            if plain_gates < gates {
                let rows = part(&recurrence, plain_gates, hidden);
                let weights =
                    self.pack_computed(&rows, transposed_matrix(hidden, hidden), blocks)?;
                blocks.push(part(&bias, gates + plain_gates, hidden));
                parameters.candidate = Some((weights, StoreBlock::placeholder(0)));
            }
            if let Some(peepholes) = &peepholes {
                blocks.push(part(peepholes, 0, 3 * hidden));
                parameters.peepholes = Some(StoreBlock::placeholder(0));
            }
            packed.push(parameters);
        }
        Ok(packed)
    }

    /// As [`input_bias`], for a bias that is computed.
    fn computed_input_bias(&mut self, bias: ValueId, sizes: &LayerSizes) -> Result<View> {
        let &LayerSizes {
            directions,
            gates,
            plain_gates,
            ..
        } = sizes;
        let bias = self.view(bias)?;
        let sums = self.new_buffer(DType::F32, &[directions.into(), gates.into()], &[0, 1]);
        let columns = |view: &View, start: usize, count: usize| {
            view.clone().slice(1, &start.into(), &count.into())
        };
        let halves = [0, gates].map(|start| columns(&bias, start, plain_gates));
        let target = self.draft.part(columns(&sums, 0, plain_gates));
        self.compute(
            "Add",
            Function::Binary(BinaryOp::Add),
            &halves.each_ref(),
            &target,
        );
        if plain_gates < gates {
            let target = self
                .draft
                .part(columns(&sums, plain_gates, gates - plain_gates));
            self.copy(&columns(&bias, plain_gates, gates - plain_gates), &target);
        }
        Ok(sums.merge(&[]).expect("it is dense"))
    }

    /// Reads the sizes off the `weights`, `[directions, gates, features]`, and
    /// `recurrence`, `[directions, gates, hidden]`.
    fn layer_sizes(
        &self,
        layer: &op::Recurrent,
        weights: ValueId,
        recurrence: ValueId,
    ) -> LayerSizes {
        let [directions, gates, features] = self.fixed_shape(weights)[..] else {
            unreachable!("the type rule gives the weights three axes");
        };
        let hidden = self.fixed_shape(recurrence)[2];
        let plain_gates = if matches!(layer.cell, Cell::Gru { .. }) {
            2 * hidden
        } else {
            gates
        };
        LayerSizes {
            directions,
            features,
            hidden,
            gates,
            plain_gates,
        }
    }

    /// Has each request check that a layer's operands and results agree with its first result, the
    /// history, which is `[steps, directions, batch, hidden]`.
    fn expect_recurrent_shapes(
        &mut self,
        sizes: &LayerSizes,
        x: &View,
        lengths: ValueId,
        first_states: &[ValueId],
        results: &[ValueId],
    ) {
        let history = self.shape(results[0]);
        let last_states = &results[1..];
        let steps = &history[0];
        let batch = &history[2];
        let state_shape: [Dim; 3] = [sizes.directions.into(), batch.clone(), sizes.hidden.into()];

        self.expect_shape(
            &x.shape,
            &[steps.clone(), batch.clone(), sizes.features.into()],
        );
        self.expect_shape(self.shape(lengths), std::slice::from_ref(batch));
        self.expect_shape(&history[1..], &state_shape);
        for &state in first_states.iter().chain(last_states) {
            self.expect_shape(self.shape(state), &state_shape);
        }
    }
}
