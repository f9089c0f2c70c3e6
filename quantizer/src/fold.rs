//! Folds the scales and shifts that follow a layer, as a batch norm leaves them, into its weights
//! and bias.

use std::collections::HashSet;

use tindra_ir::op::BinaryOp;
use tindra_ir::{Graph, NodeId, Op, Result, Tensor};

use crate::copier::Copier;
use crate::layer::{Layer, Role, floats};

pub fn fold(graph: &Graph) -> Result<Graph> {
    let mut copier = Copier::new(graph)?;
    let mut absorbed = HashSet::new();
    for node in copier.nodes() {
        if absorbed.contains(&node) {
            continue;
        }
        match Layer::at(graph, node).and_then(|layer| Some((Affine::after(graph, &layer)?, layer)))
        {
            Some((affine, layer)) => {
                affine.apply(&layer, &mut copier)?;
                absorbed.extend(affine.steps);
            }
            None => copier.copy_with_bodies(node, |_, body| fold(body))?,
        }
    }
    copier.finish()
}

/// What some nodes make of each output channel of a layer without its bias: `factor * x + shift`.
struct Affine {
    steps: Vec<NodeId>,
    factors: Vec<f32>,
    shifts: Vec<f32>,
}

impl Affine {
    fn after(graph: &Graph, layer: &Layer) -> Option<Self> {
        let (is_convolution, operands) = (layer.is_convolution(graph), graph.operands(layer.node));
        if !(layer.is_f32(graph) && (is_convolution || layer.role == Role::Integer)) {
            return None;
        }
        let channels = layer.runs().0 * layer.groups(graph);
        let shifts = if operands.len() > 2 {
            layer.bias(graph)?.1
        } else {
            vec![0.0; channels]
        };
        let mut affine = Self {
            steps: Vec::new(),
            factors: vec![1.0; channels],
            shifts,
        };
        // Scaling would make a second copy of weights that others read.
        let may_scale = graph.sole_reader(operands[1]).is_some();
        let mut value = layer.result(graph);
        while let Some((node, op, numbers)) = layer.step_after(graph, value) {
            let step = |((&factor, &shift), x): ((&f32, &f32), f32)| {
                let (factor, shift) = match op {
                    BinaryOp::Add => (factor, shift + x),
                    BinaryOp::Sub => (factor, shift - x),
                    BinaryOp::Mul if may_scale => (factor * x, shift * x),
                    BinaryOp::Div if may_scale => (factor / x, shift / x),
                    _ => return None,
                };
                (factor.is_finite() && shift.is_finite()).then_some((factor, shift))
            };
            let Some(next) = affine
                .factors
                .iter()
                .zip(&affine.shifts)
                .zip(numbers)
                .map(step)
                .collect()
            else {
                break;
            };
            (affine.factors, affine.shifts) = next;
            affine.steps.push(node);
            value = graph.results(node)[0];
        }
        // A matrix product has no bias of its own to take an `Add` in.
        (affine.scales() || (is_convolution && !affine.steps.is_empty())).then_some(affine)
    }

    fn scales(&self) -> bool {
        self.factors.iter().any(|&factor| factor != 1.0)
    }

    fn apply(&self, layer: &Layer, copier: &mut Copier<'_>) -> Result<()> {
        let graph = copier.source;
        let (op, old) = (graph.op(layer.node).clone(), graph.operands(layer.node));
        let mut operands = vec![copier.value(old[0])?];
        if self.scales() {
            operands.push(
                copier
                    .builder
                    .constant(self.scaled(layer, layer.groups(graph))?)?,
            );
            graph
                .value_name(old[1])
                .inspect(|name| copier.builder.name_value(operands[1], name));
        } else {
            operands.push(copier.value(old[1])?);
        }
        let has_bias = self.shifts.iter().any(|&shift| shift != 0.0);
        let bias = has_bias
            .then(|| copier.builder.constant(Tensor::vector(self.shifts.clone())))
            .transpose()?;
        operands.extend(bias.filter(|_| layer.is_convolution(graph)));
        let mut result = copier.builder.add(op, &operands)?;
        // The layer keeps its name, though its result takes that of the last step's.
        if let Some((node, label)) = copier
            .builder
            .graph()
            .producer(result)
            .zip(graph.label(layer.node))
        {
            copier.builder.name_node(node, label);
        }
        if let Some(bias) = bias.filter(|_| !layer.is_convolution(graph)) {
            result = copier
                .builder
                .add(Op::Binary(BinaryOp::Add), &[result, bias])?;
        }
        copier.set(graph.results(self.steps[self.steps.len() - 1])[0], result);
        Ok(())
    }

    fn scaled(&self, layer: &Layer, groups: usize) -> Result<Tensor> {
        let (mut weights, (positions, run)) = (floats(&layer.weights)?, layer.runs());
        let group_length = weights.len() / groups;
        for (group, factors) in weights
            .chunks_mut(group_length)
            .zip(self.factors.chunks(positions))
        {
            for (run, factor) in group.chunks_mut(run).zip(factors.iter().cycle()) {
                run.iter_mut().for_each(|weight| *weight *= factor);
            }
        }
        Tensor::from_vec(layer.weights.shape(), weights)
    }
}
