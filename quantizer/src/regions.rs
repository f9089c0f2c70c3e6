//! Decides which tensors of one graph are int8, and with which parameters.
//!
//! Each rounding costs accuracy, so a tensor is quantized only if an integer layer reads it, or an
//! operator that hands integers on from one layer to another. All else reads floats, which an
//! engine takes straight from a layer's sums.

use std::collections::HashSet;

use tindra_ir::op::{BinaryOp, Coordinates, Interpolation, PoolOp, ReduceOp};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use crate::calibration::usable_width;
use crate::layer::Role;
use crate::lower::Recipe;
use crate::scope::Scope;
use crate::{Parameters, Statistics};

/// An operator that reads integers in place of floats may have its operand's range be so many times
/// its result's.
const MOST_NARROWING: f64 = 2.0;

/// What an operator without weights can do with integers.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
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

fn kind(op: &Op) -> Option<Kind> {
    Some(match op {
        _ if op.only_reshapes() => Kind::Move,
        Op::Transpose(_) | Op::Slice | Op::Gather { .. } => Kind::Move,
        Op::Resize(resize) if matches!(resize.interpolation, Interpolation::Nearest(_)) => {
            (!matches!(resize.coordinates, Coordinates::CropAndResize(_))).then_some(Kind::Move)?
        }
        Op::Pool(pool) if pool.op == PoolOp::Max => Kind::Move,
        Op::Pool(pool) if pool.op != PoolOp::Sum => Kind::AveragePool,
        Op::Concat { .. } => Kind::Concat,
        Op::Binary(BinaryOp::Add) => Kind::Add,
        Op::Reduce(reduce) if reduce.op == ReduceOp::Mean => Kind::Mean,
        Op::Unary(_) | Op::Binary(_) => Kind::Elementwise,
        _ => return None,
    })
}

/// The parameters of a tensor that the graph already has from 8-bit integers, but for a zero point
/// that is not needed.
pub fn already_quantized(graph: &Graph, value: ValueId) -> Option<Parameters> {
    let (Op::Dequantize(_), &[integers, scale, _]) = graph.definition(value)? else {
        return None;
    };
    let scale = graph
        .fact(scale)
        .scalar()
        .filter(|scale| *scale > 0.0 && scale.is_finite())?;
    matches!(graph.fact(integers).dtype(), DType::I8 | DType::U8)
        .then(|| Parameters::new(scale as f32, 0))
}

pub struct Regions {
    /// For each value that is quantized.
    parameters: Vec<Option<Parameters>>,
    /// Which nodes read which of their operands as integers.
    integer_reads: HashSet<(NodeId, ValueId)>,
}

impl Regions {
    pub fn new(scope: &Scope, recipe: &Recipe<'_>) -> Self {
        let mut planner = Planner::new(scope, recipe);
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
        self.parameters[operand.index()].filter(|_| self.integer_reads.contains(&(node, operand)))
    }
}

/// Each vector has an element for each value.
struct Planner<'a> {
    scope: &'a Scope,
    graph: &'a Graph,
    recipe: &'a Recipe<'a>,
    /// The width of its range, if it can be quantized.
    widths: Vec<Option<f64>>,
    follows_layer: Vec<bool>,
    leads_to_layer: Vec<bool>,
    is_quantized: Vec<bool>,
    integer_reads: HashSet<(NodeId, ValueId)>,
}

impl<'a> Planner<'a> {
    fn new(scope: &'a Scope, recipe: &'a Recipe<'a>) -> Self {
        let graph = &scope.graph;
        let [follows_layer, leads_to_layer, is_quantized] =
            [(); 3].map(|()| vec![false; graph.values().len()]);
        let (widths, integer_reads) = Default::default();
        let mut planner = Self {
            scope,
            graph,
            recipe,
            widths,
            follows_layer,
            leads_to_layer,
            is_quantized,
            integer_reads,
        };
        planner.widths = graph
            .values()
            .map(|value| planner.statistics(value).and_then(usable_width))
            .collect();
        planner
    }

    fn statistics(&self, value: ValueId) -> Option<&'a Statistics> {
        self.recipe.profile.tensor(
            self.scope
                .key(value)
                .filter(|_| self.graph.fact(value).dtype() == DType::F32)?,
        )
    }

    /// The input of a layer that is to compute in integers.
    fn layer_input(&self, node: NodeId) -> Option<ValueId> {
        let site = self.scope.layers.get(&node)?;
        let input = self.graph.operands(node)[0];
        let has_scale =
            self.widths[input.index()].is_some() || already_quantized(self.graph, input).is_some();
        (site.layer.role == Role::Integer && self.recipe.chosen[site.number] && has_scale)
            .then_some(input)
    }

    /// A node's kind, its result and the operands that hold its data.
    fn passage(&self, node: NodeId) -> Option<(Kind, ValueId, &'a [ValueId])> {
        let (kind, operands) = (kind(self.graph.op(node))?, self.graph.operands(node));
        let data = if matches!(kind, Kind::Move | Kind::Mean) {
            &operands[..1]
        } else {
            operands
        };
        Some((kind, self.graph.results(node)[0], data))
    }

    fn keeps_range(&self, operand: ValueId, result: ValueId) -> bool {
        let widths = self.widths[operand.index()].zip(self.widths[result.index()]);
        widths.is_some_and(|(operand, result)| operand <= MOST_NARROWING * result)
    }

    fn mark_results_of_layers(&mut self) {
        for node in self.graph.nodes() {
            if self.layer_input(node).is_some() {
                self.follows_layer[self.graph.results(node)[0].index()] = true;
            } else if let Some((_, result, data)) = self.passage(node) {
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
            } else if let Some((kind, result, data)) = self.passage(node) {
                let is_able = |&operand: &ValueId| match kind {
                    Kind::Move | Kind::Concat => self.keeps_range(operand, result),
                    Kind::AveragePool => self.widths[operand.index()].is_some(),
                    _ => false,
                };
                let is_between =
                    self.is_quantized[result.index()] && self.follows_layer[result.index()];
                if is_between && data.iter().all(is_able) && !self.recipe.excludes(self.graph, node)
                {
                    data.iter().for_each(|&operand| self.demand(node, operand));
                } else if self.leads_to_layer[result.index()] {
                    data.iter()
                        .for_each(|operand| self.leads_to_layer[operand.index()] = true);
                }
            }
        }
    }

    fn demand(&mut self, reader: NodeId, value: ValueId) {
        self.integer_reads.insert((reader, value));
        (
            self.is_quantized[value.index()],
            self.leads_to_layer[value.index()],
        ) = (true, true);
    }

    /// Has a skip connection read the integers that the next layer reads, so that their floats need
    /// not be stored too.
    fn share_integers(&mut self) {
        for node in self.graph.nodes() {
            let Some((kind @ (Kind::Add | Kind::Mean), result, data)) = self.passage(node) else {
                continue;
            };
            if !self.leads_to_layer[result.index()] || self.recipe.excludes(self.graph, node) {
                continue;
            }
            for &operand in data {
                let is_at_hand =
                    self.is_quantized[operand.index()] && self.follows_layer[operand.index()];
                if is_at_hand && (kind == Kind::Mean || self.keeps_range(operand, result)) {
                    self.integer_reads.insert((node, operand));
                }
            }
        }
    }

    /// As [`Self::passage`], for a node that moves or joins integers.
    fn mover(&self, node: NodeId) -> Option<(Kind, ValueId, &'a [ValueId])> {
        self.passage(node).filter(|(kind, _, data)| {
            matches!(kind, Kind::Move | Kind::Concat)
                && self.integer_reads.contains(&(node, data[0]))
        })
    }

    fn parameters(&self) -> Vec<Option<Parameters>> {
        // Of a tensor that is only moved or selected from, what comes out is all that the range has
        // to cover.
        let mut deciders: Vec<ValueId> = self.graph.values().collect();
        for value in self.graph.values().rev() {
            if let Some((_, result, _)) = self
                .graph
                .sole_reader(value)
                .and_then(|node| self.mover(node))
            {
                deciders[value.index()] = deciders[result.index()];
            }
        }
        let mut parameters = vec![None; deciders.len()];
        for value in self
            .graph
            .values()
            .filter(|value| self.is_quantized[value.index()])
        {
            parameters[value.index()] =
                match self.graph.producer(value).and_then(|node| self.mover(node)) {
                    Some((Kind::Move, _, data)) => parameters[data[0].index()],
                    _ => already_quantized(self.graph, value).or_else(|| {
                        let statistics = self.statistics(deciders[value.index()])?;
                        Some(
                            self.recipe
                                .method
                                .parameters(statistics, self.recipe.options.scheme),
                        )
                    }),
                };
        }
        parameters
    }
}
