//! Folds the scales and shifts that follow a layer, as a batch norm leaves them, into its weights
//! and bias.

use std::collections::HashSet;

use tindra_ir::op::BinaryOp;
use tindra_ir::{Graph, NodeId, Op, Result, Tensor};

use crate::copier::Copier;
use crate::layer::{CONV_BIAS, Layer, LayerRole, floats};

/// A copy of `graph`, bodies included, with all that can be folded into its layers.
pub fn fold(graph: &Graph) -> Result<Graph> {
    let mut copier = Copier::new(graph)?;
    let mut absorbed = HashSet::new();
    for node in copier.nodes() {
        if absorbed.contains(&node) {
            continue;
        }
        if let Some(layer) = Layer::at(graph, node)
            && let Some(affine) = Affine::after(graph, &layer)
        {
            affine.apply(&layer, &mut copier)?;
            absorbed.extend(affine.steps);
        } else {
            copier.copy_with_bodies(node, |_, body| fold(body))?;
        }
    }
    copier.finish()
}

/// What some nodes make of each output channel of a layer without its bias: `factor * x + shift`.
struct Affine {
    /// The nodes that it replaces, in order.
    steps: Vec<NodeId>,
    factors: Vec<f32>,
    shifts: Vec<f32>,
}

impl Affine {
    /// The longest chain of per-channel steps after `layer`, if folding it gains anything.
    fn after(graph: &Graph, layer: &Layer) -> Option<Self> {
        let is_convolution = layer.is_convolution(graph);
        if !layer.is_f32(graph) || !(is_convolution || layer.role == LayerRole::Integer) {
            return None;
        }

        // Start from the layer's own bias, which must be constant.
        let operands = graph.operands(layer.node);
        let channels = layer.channels(graph);
        let shifts = if operands.len() > CONV_BIAS {
            let (_, bias) = layer.bias(graph)?;
            bias
        } else {
            vec![0.0; channels]
        };
        let mut affine = Self {
            steps: Vec::new(),
            factors: vec![1.0; channels],
            shifts,
        };

        // Scaling would make a second copy of weights that others read.
        let may_scale = graph.sole_reader(operands[layer.slot]).is_some();
        let mut value = layer.result(graph);
        while let Some((node, op, numbers)) = layer.step_after(graph, value) {
            if !affine.absorb(op, &numbers, may_scale) {
                break;
            }
            affine.steps.push(node);
            value = graph.results(node)[0];
        }

        // A `MatMul` has no bias of its own, so folding only shifts into it would gain nothing.
        let folds_shifts = is_convolution && !affine.steps.is_empty();
        (affine.scales() || folds_shifts).then_some(affine)
    }

    /// Applies `op` with a number for each channel. Returns false, and changes nothing, if that
    /// cannot be folded or gives a number that is not finite.
    fn absorb(&mut self, op: BinaryOp, numbers: &[f32], may_scale: bool) -> bool {
        let mut factors = Vec::with_capacity(numbers.len());
        let mut shifts = Vec::with_capacity(numbers.len());
        for ((&factor, &shift), &x) in self.factors.iter().zip(&self.shifts).zip(numbers) {
            let (factor, shift) = match op {
                BinaryOp::Add => (factor, shift + x),
                BinaryOp::Sub => (factor, shift - x),
                BinaryOp::Mul if may_scale => (factor * x, shift * x),
                BinaryOp::Div if may_scale => (factor / x, shift / x),
                _ => return false,
            };
            if !factor.is_finite() || !shift.is_finite() {
                return false;
            }
            factors.push(factor);
            shifts.push(shift);
        }
        self.factors = factors;
        self.shifts = shifts;
        true
    }

    /// Whether it changes the weights.
    fn scales(&self) -> bool {
        self.factors.iter().any(|&factor| factor != 1.0)
    }

    /// Adds the layer with its new weights and bias, in place of itself and all the steps.
    fn apply(&self, layer: &Layer, copier: &mut Copier<'_>) -> Result<()> {
        let graph = copier.source;
        let old_operands = graph.operands(layer.node);
        let old_weights = old_operands[layer.slot];
        let input = copier.value(old_operands[0])?;
        let weights = if self.scales() {
            let scaled = self.scaled_weights(layer, layer.groups(graph))?;
            let weights = copier.builder.constant(scaled)?;
            if let Some(name) = graph.value_name(old_weights) {
                copier.builder.name_value(weights, name);
            }
            weights
        } else {
            copier.value(old_weights)?
        };
        let builder = &mut copier.builder;
        let mut bias = None;
        if self.shifts.iter().any(|&shift| shift != 0.0) {
            bias = Some(builder.constant(Tensor::vector(self.shifts.clone()))?);
        }

        // A convolution takes its bias as an operand, and a `MatMul` is followed by an `Add`.
        let mut operands = vec![input, weights];
        if layer.is_convolution(graph) {
            operands.extend(bias.take());
        }
        let mut result = builder.add(graph.op(layer.node).clone(), &operands)?;
        if let Some(node) = builder.graph().producer(result)
            && let Some(label) = graph.label(layer.node)
        {
            builder.name_node(node, label);
        }
        if let Some(bias) = bias {
            result = builder.add(Op::Binary(BinaryOp::Add), &[result, bias])?;
        }

        // The layer has kept its name, but the result takes that of the last step's result.
        let last_step = self.steps[self.steps.len() - 1];
        copier.set(graph.results(last_step)[0], result);
        Ok(())
    }

    /// The layer's weights, each times the factor of its output channel.
    fn scaled_weights(&self, layer: &Layer, groups: usize) -> Result<Tensor> {
        let mut weights = floats(&layer.weights)?;
        let group_length = weights.len() / groups;
        let factors_by_group = self.factors.chunks(layer.axis_length());
        for (group, factors) in weights.chunks_mut(group_length).zip(factors_by_group) {
            let runs = group.chunks_mut(layer.run_length());
            for (run, factor) in runs.zip(factors.iter().cycle()) {
                for weight in run {
                    *weight *= factor;
                }
            }
        }
        Tensor::from_vec(layer.weights.shape(), weights)
    }
}
