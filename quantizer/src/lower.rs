//! Writes a graph in QuantizeLinear/DequantizeLinear form: operators stay float, and those that may
//! compute in integers read their operands through a `Dequantize`.

use std::collections::HashMap;

use tindra_ir::op::{BinaryOp, Quantization};
use tindra_ir::{Constant, DType, Graph, NodeId, Op, Result, Tensor, ValueId};

use crate::copier::Copier;
use crate::gauge::Gauge;
use crate::layer::Role;
use crate::regions::{Regions, already_quantized};
use crate::scope::{Scope, Site};
use crate::weights::{Bias, Rounded, Weights};
use crate::{Method, Parameters, Profile, QuantizeOptions};

/// All that decides what a quantized graph looks like.
#[derive(Clone)]
pub struct Recipe<'a> {
    pub profile: &'a Profile,
    /// Its excluded nodes are given by their labels.
    pub options: &'a QuantizeOptions,
    pub method: Method,
    /// Whether each layer is quantized, by its number.
    pub chosen: Vec<bool>,
    /// What to take off the biases of some layers, by their numbers.
    pub drifts: &'a HashMap<usize, Vec<f32>>,
}

impl Recipe<'_> {
    pub fn excludes(&self, graph: &Graph, node: NodeId) -> bool {
        self.options.excluded_kinds.contains(graph.op(node).name())
            || graph
                .label(node)
                .is_some_and(|label| self.options.excluded_nodes.contains(label))
    }
}

/// The quantized graph. With a gauge for each layer it is the float graph instead, with each chosen
/// layer quantized on the side.
pub fn lower(
    scope: &Scope,
    recipe: &Recipe<'_>,
    rounded: &mut Rounded,
    gauges: Option<&[Gauge]>,
) -> Result<Graph> {
    let (copier, regions) = (Copier::new(&scope.graph)?, Regions::new(scope, recipe));
    let (activations, constants, biases) = Default::default();
    let mut lowering = Lowering {
        graph: &scope.graph,
        recipe,
        copier,
        regions,
        rounded,
        activations,
        constants,
        biases,
    };
    for node in lowering.copier.nodes() {
        let site = scope
            .layers
            .get(&node)
            .filter(|site| recipe.chosen[site.number]);
        match (
            site.and_then(|site| Some((site, site.weights.as_ref()?))),
            scope.bodies.get(&node),
            gauges,
        ) {
            (Some((site, weights)), _, None) => {
                let (op, operands) = lowering.layer(site, weights)?;
                lowering.copier.replace(node, op, &operands)?;
            }
            (Some((site, weights)), _, Some(gauges)) => {
                lowering.gauge(site, weights, &gauges[site.number])?
            }
            (None, Some(bodies), _) => {
                lowering.copier.copy_with_bodies(node, |index, _| {
                    lower(&bodies[index], recipe, lowering.rounded, gauges)
                })?;
            }
            (None, None, None) => lowering.plain(node)?,
            (None, None, Some(_)) => lowering.copier.copy(node)?,
        }
    }
    lowering.copier.finish()
}

struct Lowering<'a> {
    graph: &'a Graph,
    recipe: &'a Recipe<'a>,
    copier: Copier<'a>,
    regions: Regions,
    rounded: &'a mut Rounded,
    /// What each old value is after rounding.
    activations: HashMap<ValueId, ValueId>,
    /// Rounded weights, by their identity.
    constants: HashMap<usize, ValueId>,
    /// For each `Add` that gives a product its bias, that product and the rounded bias.
    biases: HashMap<NodeId, (ValueId, Bias)>,
}

impl Lowering<'_> {
    fn plain(&mut self, node: NodeId) -> Result<()> {
        let operands = match self.biases.remove(&node) {
            Some((product, bias)) => vec![self.copier.value(product)?, self.bias(bias)?],
            None => self
                .graph
                .operands(node)
                .iter()
                .map(|&old| self.operand(node, old))
                .collect::<Result<_>>()?,
        };
        self.copier
            .replace(node, self.graph.op(node).clone(), &operands)
    }

    fn operand(&mut self, reader: NodeId, old: ValueId) -> Result<ValueId> {
        match self
            .regions
            .read(reader, old)
            .filter(|_| already_quantized(self.graph, old).is_none())
        {
            Some(parameters) => self.activation(old, parameters),
            None => self.copier.value(old),
        }
    }

    fn activation(&mut self, old: ValueId, parameters: Parameters) -> Result<ValueId> {
        if let Some(&rounded) = self.activations.get(&old) {
            return Ok(rounded);
        }
        let (real, builder) = (self.copier.value(old)?, &mut self.copier.builder);
        let scale = builder.constant(Tensor::scalar(parameters.scale()))?;
        let zero = builder.constant(Tensor::scalar(parameters.zero_point()))?;
        let integers = builder.add(Op::Quantize(Quantization::along(1)), &[real, scale, zero])?;
        let rounded = builder.add(
            Op::Dequantize(Quantization::along(1)),
            &[integers, scale, zero],
        )?;
        self.name_after(old, integers);
        self.activations.insert(old, rounded);
        Ok(rounded)
    }

    fn name_after(&mut self, old: ValueId, integers: ValueId) {
        if let Some(name) = self.graph.value_name(old) {
            self.copier
                .builder
                .name_value(integers, &format!("{name}.int8"));
        }
    }

    /// The node that gives a layer's result.
    fn layer(&mut self, site: &Site, weights: &Weights) -> Result<(Op, Vec<ValueId>)> {
        let (graph, layer) = (self.graph, &site.layer);
        let (op, old) = (graph.op(layer.node).clone(), graph.operands(layer.node));
        let input_scale = self
            .regions
            .read(layer.node, old[0])
            .map(|parameters| parameters.scale());
        let mut bias = layer.bias(graph).filter(|(adder, bias)| {
            bias.iter().all(|x| x.is_finite()) && !self.recipe.excludes(graph, *adder)
        });
        if let Some(((_, bias), drift)) = bias.as_mut().zip(self.recipe.drifts.get(&site.number)) {
            bias.iter_mut()
                .zip(drift)
                .for_each(|(bias, drift)| *bias -= drift);
        }
        let biased = input_scale.zip(bias.as_ref().map(|(_, bias)| &bias[..]));
        let scales = weights.scales(self.recipe.options, biased);
        let mut integer_bias =
            biased.and_then(|(input_scale, bias)| Bias::new(bias, input_scale, &scales));
        let integers = self.rounded.get(layer, &scales)?;
        let integers = self.weights(old[layer.slot], integers)?;
        if layer.role == Role::Table {
            return self.lookup(site, integers, scales);
        }

        let mut operands = Vec::new();
        for (slot, &operand) in old.iter().enumerate() {
            operands.push(match integer_bias.take_if(|_| slot == 2) {
                Some(bias) => self.bias(bias)?,
                None if slot == layer.slot => self.dequantize(integers, layer.axis, &scales)?,
                None => self.operand(layer.node, operand)?,
            });
        }
        self.biases.extend(
            bias.zip(integer_bias)
                .map(|((adder, _), bias)| (adder, (layer.result(graph), bias))),
        );
        Ok((op, operands))
    }

    fn weights(&mut self, old: ValueId, integers: Constant) -> Result<ValueId> {
        if let Some(&known) = self.constants.get(&integers.identity()) {
            return Ok(known);
        }
        let (identity, new) = (integers.identity(), self.copier.builder.constant(integers)?);
        self.name_after(old, new);
        self.constants.insert(identity, new);
        Ok(new)
    }

    fn bias(&mut self, bias: Bias) -> Result<ValueId> {
        let integers = self
            .copier
            .builder
            .constant(Tensor::vector(bias.integers))?;
        self.dequantize(integers, 0, &bias.scales)
    }

    fn dequantize(&mut self, integers: ValueId, axis: usize, scales: &[f32]) -> Result<ValueId> {
        let builder = &mut self.copier.builder;
        let shape = if scales.len() == 1 {
            vec![]
        } else {
            vec![scales.len()]
        };
        let scale = builder.constant(Tensor::from_vec(&shape, scales.to_vec())?)?;
        let zero = builder.constant(Tensor::zeros(builder.fact(integers).dtype(), &shape)?)?;
        builder.add(
            Op::Dequantize(Quantization::along(axis as i64)),
            &[integers, scale, zero],
        )
    }

    /// Looks up integers and their scales, since a `Dequantize` before the lookup would convert the
    /// whole table.
    fn lookup(
        &mut self,
        site: &Site,
        table: ValueId,
        scales: Vec<f32>,
    ) -> Result<(Op, Vec<ValueId>)> {
        let (gather, layer) = (self.graph.op(site.layer.node), &site.layer);
        let (indices, builder) = (
            self.copier.value(self.graph.operands(layer.node)[1])?,
            &mut self.copier.builder,
        );
        let rows = builder.add(gather.clone(), &[table, indices])?;
        let factors = if let [only] = scales[..] {
            builder.constant(Tensor::scalar(only))?
        } else {
            let mut shape = vec![1; layer.weights.shape().len()];
            shape[layer.axis] = scales.len();
            let scales = builder.constant(Tensor::from_vec(&shape, scales)?)?;
            builder.add(gather.clone(), &[scales, indices])?
        };
        Ok((
            Op::Binary(BinaryOp::Mul),
            vec![builder.cast(rows, DType::F32)?, factors],
        ))
    }

    fn gauge(&mut self, site: &Site, weights: &Weights, gauge: &Gauge) -> Result<()> {
        let exact = self.copier.value(site.layer.result(self.graph))?;
        let (op, operands) = self.layer(site, weights)?;
        let builder = &mut self.copier.builder;
        let rounded = builder.add(op, &operands)?;
        let difference = builder.binary(BinaryOp::Sub, rounded, exact)?;
        builder.node(Op::Probe(gauge.of_reference()), &[exact])?;
        builder.node(
            Op::Probe(gauge.of_difference(site.layer.is_convolution(self.graph))),
            &[difference],
        )?;
        Ok(())
    }
}
