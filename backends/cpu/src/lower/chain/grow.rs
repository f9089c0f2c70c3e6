//! Fits the nodes after a chain into its epilogue, one at a time.
//!
//! The epilogue's parts run in a fixed order, so a node fits only if it can be written as a part
//! that is still open. Each `absorb_…` function records one kind of node in the epilogue and
//! returns true, or returns false if the node does not fit.

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::{Chain, PerColumn};
use crate::kernels::convert::is_float;
use crate::kernels::function::Function;
use crate::lower::Compiler;
use crate::lower::quantization::quant_params_of;
use crate::lower::sensitivity::Sensitivity;

/// The largest constant term that is merged with another. A model adds a larger one for what the
/// sum rounds away, as in `(x + c) - c`, so that one must be added by itself.
const LARGEST_BIAS: f32 = 65_536.0;

impl Chain {
    /// Absorbs the nodes after the chain for as long as they fit. `is_free` says whether a node is
    /// still outside all other chains.
    pub fn grow(
        &mut self,
        compiler: &mut Compiler<'_>,
        is_free: impl Fn(NodeId) -> bool,
    ) -> Result<()> {
        let graph = compiler.graph;
        while let Some(node) = self.candidate_after(compiler, self.result, &is_free) {
            if matches!(graph.op(node), Op::Dequantize(_)) {
                // It is absorbed only together with a sum after it. Other readers are better off
                // with the integers.
                let dequantized = graph.results(node)[0];
                let Some(sum) = self.candidate_after(compiler, dequantized, &is_free) else {
                    break;
                };
                if !self.absorb_rounded_sum(compiler, node, sum) {
                    break;
                }
                self.append(graph, node);
                self.append(graph, sum);
            } else if self.absorb(compiler, node)? {
                self.append(graph, node);
            } else {
                break;
            }
        }
        Ok(())
    }

    /// The node that could follow `value` in the chain. It must be the only reader, because a value
    /// within a chain is never stored. It must also run in the head's segment, and keep the shape.
    fn candidate_after(
        &self,
        compiler: &Compiler<'_>,
        value: ValueId,
        is_free: impl Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        let graph = compiler.graph;
        let reader = graph.sole_reader(value)?;
        if !is_free(reader) || compiler.stages.of(reader) != compiler.stages.of(self.head()) {
            return None;
        }
        let &result = graph.results(reader).first()?;
        self.has_result_shape(graph, result).then_some(reader)
    }

    fn append(&mut self, graph: &Graph, node: NodeId) {
        self.nodes.push(node);
        self.result = graph.results(node)[0];
    }

    /// Absorbs one node that reads the chain's result.
    fn absorb(&mut self, compiler: &mut Compiler<'_>, node: NodeId) -> Result<bool> {
        let graph = compiler.graph;
        let from = graph.fact(self.result).dtype();
        let to = graph.fact(graph.results(node)[0]).dtype();
        let keeps_float_type = is_float(from) && to == from;
        let is_activated = self.activation.is_some();

        // The epilogue merges and reorders its arithmetic, which rounds differently.
        let sensitivity = compiler.sensitivity(graph.results(node)[0]);
        let is_arithmetic = matches!(graph.op(node), Op::Binary(_));
        if (is_arithmetic && sensitivity >= Sensitivity::Compared) || compiler.needs_doubles(node) {
            return Ok(false);
        }

        match (graph.op(node), graph.operands(node)) {
            (Op::Quantize(_), &[x, ..]) if x == self.result => {
                Ok(self.absorb_quantize(graph, node))
            }
            // An integer kernel's epilogue converts its sums to floats in any case.
            (Op::Cast(_), _) => Ok(!is_activated && from == DType::I32 && to == DType::F32),
            (&Op::Unary(op), _) if keeps_float_type => Ok(self.absorb_activation(op)),
            (&Op::Binary(op), &[a, b]) => {
                let other = if a == self.result { b } else { a };
                if is_activated {
                    return self.absorb_rescaling(compiler, op, other);
                }
                // The epilogue can compute `result op other`, but not `other - result`.
                let result_can_be_left = a == self.result || op.is_commutative();
                if !keeps_float_type || a == b || !result_can_be_left {
                    return Ok(false);
                }
                self.absorb_binary(compiler, op, other, sensitivity)
            }
            _ => Ok(false),
        }
    }

    /// Absorbs a `Quantize` to bytes, which only the integer kernels can write.
    fn absorb_quantize(&mut self, graph: &Graph, quantize: NodeId) -> bool {
        if self.int8.is_none() {
            return false;
        }
        self.quantization.output = quant_params_of(graph, quantize);
        self.quantization.output.is_some()
    }

    /// Absorbs a `Dequantize` that undoes the chain's `Quantize`, and the `Add` after it.
    ///
    /// Quantizers write a residual connection as `Add(Dequantize(Quantize(conv)), residual)`. The
    /// two conversions become a rounding in the epilogue, before it adds the residual.
    fn absorb_rounded_sum(
        &mut self,
        compiler: &Compiler<'_>,
        dequantize: NodeId,
        sum: NodeId,
    ) -> bool {
        let graph = compiler.graph;
        let output = self.quantization.output;
        let undoes_quantize = output.is_some() && quant_params_of(graph, dequantize) == output;
        if !undoes_quantize || self.activation.is_some() {
            return false;
        }
        let (Op::Binary(BinaryOp::Add), &[a, b]) = (graph.op(sum), graph.operands(sum)) else {
            return false;
        };
        let dequantized = graph.results(dequantize)[0];
        let residual = if a == dequantized { b } else { a };
        if a == b || !self.absorb_residual(compiler, residual) {
            return false;
        }
        self.quantization.rounding = self.quantization.output.take();
        true
    }

    /// Absorbs a unary function, if it is the first and the kernels have it.
    fn absorb_activation(&mut self, op: UnaryOp) -> bool {
        if self.activation.is_some() || !Function::Unary(op).is_supported() {
            return false;
        }
        self.activation = Some(op);
        true
    }

    /// Absorbs `result op other` before the activation, as a scale, a bias or a residual. Returns
    /// whether it fitted into the epilogue.
    fn absorb_binary(
        &mut self,
        compiler: &mut Compiler<'_>,
        op: BinaryOp,
        other: ValueId,
        sensitivity: Sensitivity,
    ) -> Result<bool> {
        use BinaryOp::{Add, Div, Mul, Sub};
        let graph = compiler.graph;

        // The chain already rounds to 8 bits. The epilogue applies its scale and bias before that
        // rounding, whereas this node comes after it.
        if self.quantization.rounding.is_some() {
            return Ok(false);
        }
        if !matches!(op, Add | Sub | Mul | Div) {
            return Ok(false);
        }

        // What varies from row to row can only be the residual.
        if !self.is_per_column(graph, other) {
            return Ok(op == Add && self.absorb_residual(compiler, other));
        }

        // Numbers that are computed at run time cannot be folded into others while compiling, so
        // they need a scale, a bias or a residual that is still unused.
        if !compiler.stages.is_constant(graph, other) {
            return Ok(match op {
                Mul => self.absorb_computed_scale(other),
                Add => self.absorb_computed_term(compiler, other),
                _ => false,
            });
        }

        // Constants are folded into the scale and the bias that are there already.
        let numbers = compiler.constants.floats(graph, other)?;
        // Only a power of two has an exact inverse. With any other, 41 / 41 may fall short of 1.
        let is_power_of_two = |number: &f32| number.to_bits().trailing_zeros() >= 23;
        let may_invert = sensitivity == Sensitivity::None || numbers.iter().all(is_power_of_two);
        // A bias may cancel a sum exactly, which it would not once it has been scaled and rounded.
        if op == Mul && self.bias.is_some() && !may_invert {
            return Ok(false);
        }
        Ok(match op {
            Add => self.absorb_constant_terms(&numbers, |a, b| a + b),
            Sub => self.absorb_constant_terms(&numbers, |a, b| a - b),
            Mul => self.absorb_constant_factors(&numbers, |a, b| a * b),
            Div if may_invert => self.absorb_constant_factors(&numbers, |a, b| a / b),
            _ => false,
        })
    }

    /// Absorbs `result + term` as the residual, if there is none yet, and returns whether it did.
    /// The term must have the result's shape, or be one row that is added to every row.
    fn absorb_residual(&mut self, compiler: &Compiler<'_>, term: ValueId) -> bool {
        let graph = compiler.graph;
        let is_row = self.is_per_column(graph, term) && graph.fact(term).scalar().is_none();
        let has_usable_shape = is_row || self.has_result_shape(graph, term);
        if self.residual.is_some() || !has_usable_shape {
            return false;
        }
        // An integer kernel can dequantize a residual of full size itself.
        if self.int8.is_some()
            && !is_row
            && let Some((bytes, params)) = compiler.quantized_source(term, self.head())
        {
            self.residual = Some(bytes);
            self.quantization.residual = Some(params);
        } else {
            self.residual = Some(term);
        }
        true
    }

    /// Absorbs a multiplication by run-time numbers. The scale is the epilogue's first part, so
    /// nothing may have been absorbed that it would have to multiply too.
    fn absorb_computed_scale(&mut self, factors: ValueId) -> bool {
        if self.scale.is_some() || self.bias.is_some() || self.residual.is_some() {
            return false;
        }
        self.scale = Some(PerColumn::Computed(factors));
        true
    }

    /// Absorbs an addition of run-time numbers for each column: as the bias if there is none yet,
    /// or else as the residual if the result is a single row.
    fn absorb_computed_term(&mut self, compiler: &Compiler<'_>, terms: ValueId) -> bool {
        if self.bias.is_none() {
            self.bias = Some(PerColumn::Computed(terms));
            return true;
        }
        self.has_result_shape(compiler.graph, terms) && self.absorb_residual(compiler, terms)
    }

    /// Absorbs an addition or a subtraction of constants, by applying it to the bias.
    fn absorb_constant_terms(&mut self, terms: &[f32], combine: fn(f64, f64) -> f64) -> bool {
        if terms.iter().any(|term| term.abs() > LARGEST_BIAS) {
            return false;
        }
        let Some(bias) = self.folded(&self.bias, 0.0, terms, combine) else {
            return false;
        };
        self.bias = Some(bias);
        true
    }

    /// Absorbs a multiplication or a division by constants, by applying it to both the scale and
    /// the bias: `(x * scale + bias) * c = x * (scale * c) + bias * c`.
    fn absorb_constant_factors(&mut self, factors: &[f32], combine: fn(f64, f64) -> f64) -> bool {
        // The residual would have to be multiplied as well.
        if self.residual.is_some() {
            return false;
        }
        let Some(scale) = self.folded(&self.scale, 1.0, factors, combine) else {
            return false;
        };
        let Some(bias) = self.folded(&self.bias, 0.0, factors, combine) else {
            return false;
        };
        self.scale = Some(scale);
        if self.bias.is_some() {
            self.bias = Some(bias);
        }
        true
    }

    /// `combine(old, number)` for each column, where an absent `old` is `neutral` and one number
    /// serves all columns.
    ///
    /// Folding may change nothing but the rounding. So it fails if a number or an outcome is
    /// infinite, NaN or subnormal as an `f32`, and also if `old` is not known while compiling.
    fn folded(
        &self,
        old: &Option<PerColumn>,
        neutral: f32,
        numbers: &[f32],
        combine: fn(f64, f64) -> f64,
    ) -> Option<PerColumn> {
        let old = match old {
            None => &vec![neutral; self.columns],
            Some(PerColumn::Fixed(old)) => old,
            Some(PerColumn::Computed(_)) => return None,
        };
        let fits_f32 = |x: f64| x == 0.0 || (x as f32).is_normal();
        let mut folded = Vec::with_capacity(old.len());
        for (&old, &number) in old.iter().zip(numbers.iter().cycle()) {
            let outcome = combine(old.into(), number.into());
            if !fits_f32(number.into()) || !fits_f32(outcome) {
                return None;
            }
            folded.push(outcome as f32);
        }
        Some(PerColumn::Fixed(folded))
    }

    /// Absorbs `result * c` or `result + c` after the activation, where `c` is one constant number.
    fn absorb_rescaling(
        &mut self,
        compiler: &mut Compiler<'_>,
        op: BinaryOp,
        other: ValueId,
    ) -> Result<bool> {
        // The integer kernels' epilogue ends with the activation.
        if self.int8.is_some() {
            return Ok(false);
        }
        let graph = compiler.graph;
        let fact = graph.fact(other);
        let has_one_element = fact
            .shape()
            .is_some_and(|shape| shape.iter().all(|size| size.is(1)));
        let is_constant = compiler.stages.is_constant(graph, other);
        if !has_one_element || !is_float(fact.dtype()) || !is_constant {
            return Ok(false);
        }

        let number = compiler.constants.floats(graph, other)?[0];
        self.rescaling = Some(match (op, self.rescaling) {
            // Adding -0 changes nothing, not even a zero's sign.
            (BinaryOp::Mul, None) => (number, -0.0),
            (BinaryOp::Add, None) => (1.0, number),
            (BinaryOp::Add, Some((factor, term)))
                if term == 0.0 && number.abs() <= LARGEST_BIAS =>
            {
                (factor, number)
            }
            _ => return Ok(false),
        });
        Ok(true)
    }

    fn has_result_shape(&self, graph: &Graph, value: ValueId) -> bool {
        graph.fact(value).shape() == graph.fact(self.result).shape()
    }

    /// Whether a value that broadcasts against the result is the same in every row.
    fn is_per_column(&self, graph: &Graph, value: ValueId) -> bool {
        let shape = graph.fact(value).shape().unwrap_or_default();
        let result_rank = graph.fact(self.result).rank().unwrap_or(0);
        let holds_columns = |axis: usize, size: &Dim| {
            // Broadcasting lines the shapes up at their last axes.
            let result_axis = axis + result_rank - shape.len();
            result_axis == self.column_axis && size.size() == Some(self.columns)
        };
        shape
            .iter()
            .enumerate()
            .all(|(axis, size)| size.is(1) || holds_columns(axis, size))
    }
}
