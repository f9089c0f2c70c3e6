//! Decides which tensors of one graph are int8, and with which parameters.
//!
//! Each rounding costs accuracy, so a tensor is quantized only if an integer layer reads it, or an
//! operator that hands integers on from one layer to another. All else reads floats, which an
//! engine takes straight from a layer's accumulators.

use std::collections::HashSet;

use tindra_ir::op::{BinaryOp, Coordinates, Interpolation, PoolOp, ReduceOp};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use crate::calibration::usable_width;
use crate::layer::LayerRole;
use crate::lower::QuantConfig;
use crate::scope::GraphScope;
use crate::{Parameters, Statistics};

/// An operator reads integers only if its operand's range is at most this many times as wide as its
/// result's. Otherwise the operand's steps would be too coarse for the result.
const MOST_NARROWING: f64 = 2.0;

/// What an operator without weights can do with integers.
#[derive(Clone, Copy, PartialEq)]
enum PassKind {
    /// Moves or selects its first operand's elements, and so shares its parameters.
    Move,
    Concat,
    AveragePool,
    /// Reads an operand as integers if that is quantized anyway.
    Add,
    Mean,
    /// Reads floats, but engines fuse it with the layer before it.
    Elementwise,
}

fn kind(op: &Op) -> Option<PassKind> {
    Some(match op {
        _ if op.only_reshapes() => PassKind::Move,
        Op::Transpose(_) | Op::Slice | Op::Gather { .. } => PassKind::Move,
        Op::Resize(resize) => {
            // Cropping may fill in a value that the operand does not have.
            let is_nearest = matches!(resize.interpolation, Interpolation::Nearest(_));
            let crops = matches!(resize.coordinates, Coordinates::CropAndResize(_));
            if !is_nearest || crops {
                return None;
            }
            PassKind::Move
        }
        Op::Pool(pool) if pool.op == PoolOp::Max => PassKind::Move,
        Op::Pool(pool) if pool.op != PoolOp::Sum => PassKind::AveragePool,
        Op::Concat { .. } => PassKind::Concat,
        Op::Binary(BinaryOp::Add) => PassKind::Add,
        Op::Reduce(reduce) if reduce.op == ReduceOp::Mean => PassKind::Mean,
        Op::Unary(_) | Op::Binary(_) => PassKind::Elementwise,
        _ => return None,
    })
}

/// A node without weights, through which a layer's result may reach another layer.
struct PassThrough<'a> {
    kind: PassKind,
    /// The operands that hold its data, as opposed to shapes, axes or indices.
    data: &'a [ValueId],
    result: ValueId,
}

/// The parameters of a tensor that the graph already dequantizes from 8-bit integers. Only their
/// scale is needed, so the zero point is given as 0.
pub fn already_quantized(graph: &Graph, value: ValueId) -> Option<Parameters> {
    let (Op::Dequantize(_), &[integers, scale, _]) = graph.definition(value)? else {
        return None;
    };
    let scale = graph.fact(scale).scalar()?;
    let is_8_bit = matches!(graph.fact(integers).dtype(), DType::I8 | DType::U8);
    if is_8_bit && scale > 0.0 && scale.is_finite() {
        Some(Parameters::new(scale as f32, 0))
    } else {
        None
    }
}

/// The parts of one graph that pass integers.
pub struct Regions {
    /// For each value that is quantized.
    parameters: Vec<Option<Parameters>>,
    /// Which nodes read which of their operands as integers.
    integer_reads: HashSet<(NodeId, ValueId)>,
}

impl Regions {
    pub fn new(scope: &GraphScope, config: &QuantConfig<'_>) -> Self {
        let mut planner = RegionPlanner::new(scope, config);
        planner.mark_results_of_layers();
        planner.demand_integers();
        planner.share_integers();
        Self {
            parameters: planner.parameters(),
            integer_reads: planner.integer_reads,
        }
    }

    /// The parameters with which a node reads an operand, if it reads it as integers.
    pub fn read(&self, node: NodeId, operand: ValueId) -> Option<Parameters> {
        if self.integer_reads.contains(&(node, operand)) {
            self.parameters[operand.index()]
        } else {
            None
        }
    }
}

/// Each vector has an element for each value.
struct RegionPlanner<'a> {
    scope: &'a GraphScope,
    graph: &'a Graph,
    config: &'a QuantConfig<'a>,
    /// The width of its range, if it can be quantized.
    widths: Vec<Option<f64>>,
    /// Whether it comes from an integer layer, directly or through nodes without weights.
    follows_layer: Vec<bool>,
    /// Whether it goes to an integer layer in the same way.
    leads_to_layer: Vec<bool>,
    is_quantized: Vec<bool>,
    integer_reads: HashSet<(NodeId, ValueId)>,
}

impl<'a> RegionPlanner<'a> {
    fn new(scope: &'a GraphScope, config: &'a QuantConfig<'a>) -> Self {
        let graph = &scope.graph;
        let value_count = graph.values().len();
        let mut planner = Self {
            scope,
            graph,
            config,
            widths: Vec::new(),
            follows_layer: vec![false; value_count],
            leads_to_layer: vec![false; value_count],
            is_quantized: vec![false; value_count],
            integer_reads: HashSet::new(),
        };
        planner.widths = graph
            .values()
            .map(|value| planner.statistics(value).and_then(usable_width))
            .collect();
        planner
    }

    /// What the profile saw of `value`, if that is an `f32` tensor.
    fn statistics(&self, value: ValueId) -> Option<&'a Statistics> {
        let key = self.scope.key(value)?;
        if self.graph.fact(value).dtype() != DType::F32 {
            return None;
        }
        self.config.profile.tensor(key)
    }

    /// The input of a layer that is to compute in integers.
    fn layer_input(&self, node: NodeId) -> Option<ValueId> {
        let entry = self.scope.layers.get(&node)?;
        let input = self.graph.operands(node)[0];
        let has_scale =
            self.widths[input.index()].is_some() || already_quantized(self.graph, input).is_some();
        let is_integer = entry.layer.role == LayerRole::Integer && self.config.chosen[entry.number];
        (is_integer && has_scale).then_some(input)
    }

    /// `None` for a node that can do nothing with integers.
    fn pass_through(&self, node: NodeId) -> Option<PassThrough<'a>> {
        let kind = kind(self.graph.op(node))?;
        let operands = self.graph.operands(node);
        let data = match kind {
            PassKind::Move | PassKind::Mean => &operands[..1],
            _ => operands,
        };
        Some(PassThrough {
            kind,
            data,
            result: self.graph.results(node)[0],
        })
    }

    /// Whether the steps of `operand` are fine enough for `result`.
    fn keeps_range(&self, operand: ValueId, result: ValueId) -> bool {
        match (self.widths[operand.index()], self.widths[result.index()]) {
            (Some(operand), Some(result)) => operand <= MOST_NARROWING * result,
            _ => false,
        }
    }

    /// Goes forward from each integer layer, to fill in `follows_layer`.
    fn mark_results_of_layers(&mut self) {
        for node in self.graph.nodes() {
            if self.layer_input(node).is_some() {
                self.follows_layer[self.graph.results(node)[0].index()] = true;
            } else if let Some(PassThrough { data, result, .. }) = self.pass_through(node) {
                self.follows_layer[result.index()] = data
                    .iter()
                    .any(|operand| self.follows_layer[operand.index()]);
            }
        }
    }

    /// Goes back from each layer's input for as long as integers can be handed on.
    fn demand_integers(&mut self) {
        for node in self.graph.nodes().rev() {
            if let Some(input) = self.layer_input(node) {
                self.demand(node, input);
                continue;
            }
            let Some(PassThrough { kind, data, result }) = self.pass_through(node) else {
                continue;
            };
            let can_be_integers = |&operand: &ValueId| match kind {
                PassKind::Move | PassKind::Concat => self.keeps_range(operand, result),
                PassKind::AveragePool => self.widths[operand.index()].is_some(),
                PassKind::Add | PassKind::Mean | PassKind::Elementwise => false,
            };
            let is_between_layers =
                self.is_quantized[result.index()] && self.follows_layer[result.index()];
            if is_between_layers
                && data.iter().all(can_be_integers)
                && !self.config.excludes(self.graph, node)
            {
                for &operand in data {
                    self.demand(node, operand);
                }
            } else if self.leads_to_layer[result.index()] {
                for operand in data {
                    self.leads_to_layer[operand.index()] = true;
                }
            }
        }
    }

    /// Has `reader` read `value` as integers.
    fn demand(&mut self, reader: NodeId, value: ValueId) {
        self.integer_reads.insert((reader, value));
        self.is_quantized[value.index()] = true;
        self.leads_to_layer[value.index()] = true;
    }

    /// Has a skip connection read the integers that the next layer reads, so that their floats need
    /// not be stored too.
    fn share_integers(&mut self) {
        for node in self.graph.nodes() {
            let Some(PassThrough { kind, data, result }) = self.pass_through(node) else {
                continue;
            };
            if !matches!(kind, PassKind::Add | PassKind::Mean) {
                continue;
            }
            if !self.leads_to_layer[result.index()] || self.config.excludes(self.graph, node) {
                continue;
            }
            for &operand in data {
                let has_integers =
                    self.is_quantized[operand.index()] && self.follows_layer[operand.index()];
                if has_integers && (kind == PassKind::Mean || self.keeps_range(operand, result)) {
                    self.integer_reads.insert((node, operand));
                }
            }
        }
    }

    /// As [`Self::pass_through`], but only for a node that moves or joins integers.
    fn integer_mover(&self, node: NodeId) -> Option<PassThrough<'a>> {
        let mover = self.pass_through(node)?;
        let moves = matches!(mover.kind, PassKind::Move | PassKind::Concat);
        (moves && self.integer_reads.contains(&(node, mover.data[0]))).then_some(mover)
    }

    /// By value: its parameters, if it is quantized.
    fn parameters(&self) -> Vec<Option<Parameters>> {
        // By value: the one whose statistics choose its range. If a tensor is only moved, joined or
        // selected from, its range need cover only what comes out of that.
        let mut range_from: Vec<ValueId> = self.graph.values().collect();
        for value in self.graph.values().rev() {
            if let Some(reader) = self.graph.sole_reader(value)
                && let Some(mover) = self.integer_mover(reader)
            {
                range_from[value.index()] = range_from[mover.result.index()];
            }
        }

        let scheme = self.config.options.scheme;
        let mut parameters = vec![None; range_from.len()];
        for value in self.graph.values() {
            let index = value.index();
            if !self.is_quantized[index] {
                continue;
            }
            if let Some(producer) = self.graph.producer(value)
                && let Some(mover) = self.integer_mover(producer)
                && mover.kind == PassKind::Move
            {
                // Integers that are only moved keep their meaning.
                parameters[index] = parameters[mover.data[0].index()];
            } else if let Some(existing) = already_quantized(self.graph, value) {
                parameters[index] = Some(existing);
            } else if let Some(statistics) = self.statistics(range_from[index]) {
                parameters[index] = Some(self.config.method.parameters(statistics, scheme));
            }
        }
        parameters
    }
}
