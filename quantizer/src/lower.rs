//! Writes a graph in QuantizeLinear/DequantizeLinear form: operators stay float, and those that may
//! compute in integers read their operands through a `Dequantize`.

use std::collections::HashMap;
use std::rc::Rc;

use tindra_ir::op::{BinaryOp, Quantization};
use tindra_ir::{Constant, DType, Graph, NodeId, Op, Result, Tensor, ValueId};

use crate::copier::Copier;
use crate::layer::{CONV_BIAS, LayerRole};
use crate::meter::LayerErrorMeter;
use crate::regions::{Regions, already_quantized};
use crate::scope::{GraphScope, NumberedLayer};
use crate::weights::{IntegerBias, WeightCache, WeightRanges};
use crate::{Method, Parameters, Profile, QuantizeOptions};

/// All that decides what a quantized graph looks like.
#[derive(Clone)]
pub struct QuantConfig<'a> {
    pub profile: &'a Profile,
    /// Its excluded nodes are given by their labels.
    pub options: &'a QuantizeOptions,
    pub method: Method,
    /// Whether each layer is quantized, by its number.
    pub chosen: Vec<bool>,
    /// What to take off the biases of some layers, by their numbers.
    pub mean_errors: Rc<HashMap<usize, Vec<f32>>>,
}

impl QuantConfig<'_> {
    /// Whether the user keeps `node` in float, by its kind or by its label.
    pub fn excludes(&self, graph: &Graph, node: NodeId) -> bool {
        let options = self.options;
        options.excluded_kinds.contains(graph.op(node).name())
            || graph
                .label(node)
                .is_some_and(|label| options.excluded_nodes.contains(label))
    }
}

/// The quantized graph.
///
/// Given a meter for each layer, this is the float graph instead. Each chosen layer then has a
/// quantized twin, whose result goes only to its meter.
pub fn lower(
    scope: &GraphScope,
    config: &QuantConfig<'_>,
    rounded: &mut WeightCache,
    meters: Option<&[LayerErrorMeter]>,
) -> Result<Graph> {
    let mut writer = QdqWriter {
        graph: &scope.graph,
        config,
        copier: Copier::new(&scope.graph)?,
        regions: Regions::new(scope, config),
        rounded,
        activations: HashMap::new(),
        constants: HashMap::new(),
        biases: HashMap::new(),
    };
    for node in writer.copier.nodes() {
        if let Some(entry) = scope.layers.get(&node)
            && config.chosen[entry.number]
            && let Some(weights) = &entry.weights
        {
            if let Some(meters) = meters {
                writer.add_measured_twin(entry, weights, &meters[entry.number])?;
            } else {
                let (op, operands) = writer.layer(entry, weights)?;
                writer.copier.replace(node, op, &operands)?;
            }
        } else if let Some(bodies) = scope.bodies.get(&node) {
            writer.copier.copy_with_bodies(node, |index, _| {
                lower(&bodies[index], config, writer.rounded, meters)
            })?;
        } else if meters.is_some() {
            writer.copier.copy(node)?;
        } else {
            writer.plain(node)?;
        }
    }
    writer.copier.finish()
}

/// Writes one graph, without its bodies. An *old* value is one of the float graph.
struct QdqWriter<'a> {
    graph: &'a Graph,
    config: &'a QuantConfig<'a>,
    copier: Copier<'a>,
    regions: Regions,
    rounded: &'a mut WeightCache,
    /// What each old value is after rounding.
    activations: HashMap<ValueId, ValueId>,
    /// Rounded weights, by their identity.
    constants: HashMap<usize, ValueId>,
    /// For each `Add` that gives a `MatMul` its bias, the result of that `MatMul` and the rounded
    /// bias.
    biases: HashMap<NodeId, (ValueId, IntegerBias)>,
}

impl QdqWriter<'_> {
    /// Copies a node that is no quantized layer, with rounded operands where it reads integers.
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

    /// The new value that `reader` reads in place of `old`.
    fn operand(&mut self, reader: NodeId, old: ValueId) -> Result<ValueId> {
        if let Some(parameters) = self.regions.read(reader, old)
            && already_quantized(self.graph, old).is_none()
        {
            return self.activation(old, parameters);
        }
        self.copier.value(old)
    }

    /// `old` after a `Quantize` and a `Dequantize`, which all its readers share.
    fn activation(&mut self, old: ValueId, parameters: Parameters) -> Result<ValueId> {
        if let Some(&rounded) = self.activations.get(&old) {
            return Ok(rounded);
        }
        let real = self.copier.value(old)?;
        let builder = &mut self.copier.builder;
        let scale = builder.constant(Tensor::scalar(parameters.scale()))?;
        let zero_point = builder.constant(Tensor::scalar(parameters.zero_point()))?;
        let integers = builder.add(
            Op::Quantize(Quantization::along(1)),
            &[real, scale, zero_point],
        )?;
        let rounded = builder.add(
            Op::Dequantize(Quantization::along(1)),
            &[integers, scale, zero_point],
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

    /// Adds a layer's quantized operands. Returns the operator and the operands of the node that
    /// gives its result, which the caller adds.
    fn layer(
        &mut self,
        entry: &NumberedLayer,
        weights: &WeightRanges,
    ) -> Result<(Op, Vec<ValueId>)> {
        let graph = self.graph;
        let layer = &entry.layer;
        let old_operands = graph.operands(layer.node);
        let input = old_operands[0];

        // A bias becomes int32 only if the input is int8, since its scale follows from the input's.
        let input_parameters = self.regions.read(layer.node, input);
        let bias = self.corrected_bias(entry);
        let input_scale_and_bias = match (input_parameters, &bias) {
            (Some(parameters), Some((_, bias))) => Some((parameters.scale(), &bias[..])),
            _ => None,
        };
        let scales = weights.scales(self.config.options, input_scale_and_bias);
        let mut integer_bias = input_scale_and_bias
            .and_then(|(input_scale, bias)| IntegerBias::new(bias, input_scale, &scales));

        let rounded = self.rounded.get(layer, &scales)?;
        let integer_weights = self.weights(old_operands[layer.slot], rounded)?;
        if layer.role == LayerRole::Table {
            return self.lookup(entry, integer_weights, scales);
        }

        let mut operands = Vec::new();
        for (slot, &old) in old_operands.iter().enumerate() {
            let new = if slot == layer.slot {
                self.dequantize(integer_weights, layer.axis, &scales)?
            } else if slot == CONV_BIAS
                && let Some(bias) = integer_bias.take()
            {
                self.bias(bias)?
            } else {
                self.operand(layer.node, old)?
            };
            operands.push(new);
        }

        // A `MatMul` takes no bias, so that waits for the `Add` after it.
        if let Some((adder, _)) = bias
            && let Some(integer_bias) = integer_bias
        {
            self.biases
                .insert(adder, (layer.result(graph), integer_bias));
        }
        Ok((graph.op(layer.node).clone(), operands))
    }

    /// The node that adds a layer's bias, and that bias less the layer's mean error. `None` if
    /// there is no bias, or it must stay as it is.
    fn corrected_bias(&self, entry: &NumberedLayer) -> Option<(NodeId, Vec<f32>)> {
        let (adder, mut bias) = entry.layer.bias(self.graph)?;
        if !bias.iter().all(|x| x.is_finite()) || self.config.excludes(self.graph, adder) {
            return None;
        }
        if let Some(mean_errors) = self.config.mean_errors.get(&entry.number) {
            for (bias, mean_error) in bias.iter_mut().zip(mean_errors) {
                *bias -= mean_error;
            }
        }
        Some((adder, bias))
    }

    /// Adds the rounded form of the weights `old`, once for all layers that share it.
    fn weights(&mut self, old: ValueId, integers: Constant) -> Result<ValueId> {
        let identity = integers.identity();
        if let Some(&known) = self.constants.get(&identity) {
            return Ok(known);
        }
        let new = self.copier.builder.constant(integers)?;
        self.name_after(old, new);
        self.constants.insert(identity, new);
        Ok(new)
    }

    /// Adds an int32 bias, and returns it dequantized.
    fn bias(&mut self, bias: IntegerBias) -> Result<ValueId> {
        let integers = self
            .copier
            .builder
            .constant(Tensor::vector(bias.integers))?;
        self.dequantize(integers, 0, &bias.scales)
    }

    /// Adds a `Dequantize` with zero point 0, and either one scale or one for each position along
    /// `axis`.
    fn dequantize(&mut self, integers: ValueId, axis: usize, scales: &[f32]) -> Result<ValueId> {
        let builder = &mut self.copier.builder;
        let shape = if scales.len() == 1 {
            vec![]
        } else {
            vec![scales.len()]
        };
        let scale = builder.constant(Tensor::from_vec(&shape, scales.to_vec())?)?;
        let zero_point =
            builder.constant(Tensor::zeros(builder.fact(integers).dtype(), &shape)?)?;
        builder.add(
            Op::Dequantize(Quantization::along(axis as i64)),
            &[integers, scale, zero_point],
        )
    }

    /// Looks up integers and their scales, since a `Dequantize` before the lookup would convert the
    /// whole table.
    fn lookup(
        &mut self,
        entry: &NumberedLayer,
        table: ValueId,
        scales: Vec<f32>,
    ) -> Result<(Op, Vec<ValueId>)> {
        let layer = &entry.layer;
        let gather = self.graph.op(layer.node);
        let old_indices = self.graph.operands(layer.node)[1];
        let indices = self.copier.value(old_indices)?;
        let builder = &mut self.copier.builder;
        let rows = builder.add(gather.clone(), &[table, indices])?;
        let factors = if let [only] = scales[..] {
            builder.constant(Tensor::scalar(only))?
        } else {
            let mut shape = vec![1; layer.weights.shape().len()];
            shape[layer.axis] = scales.len();
            let scales = builder.constant(Tensor::from_vec(&shape, scales)?)?;
            builder.add(gather.clone(), &[scales, indices])?
        };
        let rows = builder.cast(rows, DType::F32)?;
        Ok((Op::Binary(BinaryOp::Mul), vec![rows, factors]))
    }

    /// Copies a layer in float, and adds a quantized twin whose difference from it goes to `meter`.
    fn add_measured_twin(
        &mut self,
        entry: &NumberedLayer,
        weights: &WeightRanges,
        meter: &LayerErrorMeter,
    ) -> Result<()> {
        let exact = self.copier.value(entry.layer.result(self.graph))?;
        let (op, operands) = self.layer(entry, weights)?;
        let builder = &mut self.copier.builder;
        let rounded = builder.add(op, &operands)?;
        let difference = builder.binary(BinaryOp::Sub, rounded, exact)?;
        builder.node(Op::Probe(meter.of_reference()), &[exact])?;
        let channels_first = entry.layer.is_convolution(self.graph);
        builder.node(
            Op::Probe(meter.of_difference(channels_first)),
            &[difference],
        )?;
        Ok(())
    }
}
