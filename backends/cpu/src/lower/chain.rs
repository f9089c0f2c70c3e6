//! A product with constant weights, or a norm of an image, and the nodes after it that its epilogue
//! can do.

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::constants::constant_shape;
use super::integers::Integers;
use super::quantization::quant_params_of;
use super::segment::Lowering;
use super::stages::Place;
use super::view::View;
use crate::kernels::convert::is_float;
use crate::kernels::epilogue::Epilogue;
use crate::kernels::function::Function;
use crate::kernels::int8::EpilogueQuantization;

/// A larger term is added for what it rounds away, as in `(x + c) - c`, and so must be added by
/// itself.
const LARGEST_BIAS: f32 = 65_536.0;

/// A number for each column.
#[derive(Clone)]
pub enum PerColumn {
    Fixed(Vec<f32>),
    Computed(ValueId),
}

pub struct Chain {
    /// The product comes first.
    pub nodes: Vec<NodeId>,
    pub result: ValueId,
    /// The axis of the result that holds the product's columns.
    pub axis: usize,
    /// What it multiplies, if that is bytes. Only then can the epilogue take and give bytes, on
    /// these `quantization`.
    pub integers: Option<Integers>,
    pub quantization: EpilogueQuantization,
    columns: usize,
    scale: Option<PerColumn>,
    bias: Option<PerColumn>,
    residual: Option<ValueId>,
    activation: Option<UnaryOp>,
    rescaling: Option<(f32, f32)>,
}

impl Chain {
    /// These nodes, which end with this scale and bias.
    pub fn of(
        nodes: Vec<NodeId>,
        graph: &Graph,
        axis: usize,
        columns: usize,
        [scale, bias]: [Option<PerColumn>; 2],
    ) -> Self {
        let (result, quantization) = (
            graph.results(nodes[nodes.len() - 1])[0],
            EpilogueQuantization::default(),
        );
        Self {
            nodes,
            result,
            axis,
            integers: None,
            quantization,
            columns,
            scale,
            bias,
            residual: None,
            activation: None,
            rescaling: None,
        }
    }

    /// The chain of `node` alone, if it is a product whose weights can be packed.
    pub fn start(compiler: &mut Compiler<'_>, node: NodeId) -> Result<Option<Self>> {
        let (graph, stages) = (compiler.graph, compiler.stages);
        let (op, operands) = (graph.op(node), graph.operands(node));
        if !matches!(stages.place(node), Place::Segment(_))
            || !matches!(
                op,
                Op::Conv(_) | Op::ConvInteger(_) | Op::MatMul(_) | Op::MatMulInteger
            )
        {
            return Ok(None);
        }
        let (result, weights) = (
            graph.results(node)[0],
            constant_shape(graph, stages, operands[1]),
        );
        let Some(weights) = weights.filter(|shape| !shape.contains(&0)) else {
            return Ok(None);
        };
        let (fact, rank) = (graph.fact(result), graph.fact(result).rank().unwrap_or(0));
        let (is_conv, is_integer) = (
            matches!(op, Op::Conv(_) | Op::ConvInteger(_)),
            matches!(op, Op::ConvInteger(_) | Op::MatMulInteger),
        );
        let integers = Integers::of_operator(compiler, node).filter(|_| is_integer);
        let is_packable = match op {
            Op::Conv(conv) | Op::ConvInteger(conv) => rank <= 5 && !conv.window.ceil_mode,
            _ => weights.len() == 2,
        } && (is_float(fact.dtype()) || integers.is_some());
        let axis = if is_conv { 1 } else { rank.saturating_sub(1) };
        let Some(columns) = fact
            .shape()
            .filter(|_| is_packable)
            .and_then(|shape| shape[axis].size())
        else {
            return Ok(None);
        };
        let mut chain = Self {
            integers,
            ..Self::of(vec![node], graph, axis, columns, [None, None])
        };
        let column_axis = usize::from(matches!(op, Op::MatMul(matmul) if !matmul.transpose_b));
        if !is_integer
            && let Some((integers, scales)) = Integers::behind(compiler, node, column_axis)?
        {
            (chain.integers, chain.scale) = (Some(integers), Some(PerColumn::Fixed(scales)));
        }
        if let (Op::Conv(_), Some(&bias)) = (op, operands.get(2)) {
            chain.bias = Some(match stages.is_constant(graph, bias) {
                true => PerColumn::Fixed(compiler.constants.floats(graph, bias)?),
                false => PerColumn::Computed(bias),
            });
        }
        Ok(Some(chain))
    }

    /// Takes on the one reader of the result, if it `is_free` and the epilogue can do it.
    pub fn grow(
        &mut self,
        compiler: &mut Compiler<'_>,
        is_free: impl Fn(NodeId) -> bool,
    ) -> Result<bool> {
        let (graph, stages, place) = (
            compiler.graph,
            compiler.stages,
            compiler.stages.place(self.nodes[0]),
        );
        let fact = graph.fact(self.result);
        let next = |value: ValueId| {
            let node = graph
                .sole_reader(value)
                .filter(|&node| is_free(node) && stages.place(node) == place)?;
            let &result = graph.results(node).first()?;
            (graph.fact(result).shape() == fact.shape()).then_some((node, result))
        };
        let Some((mut node, mut result)) = next(self.result) else {
            return Ok(false);
        };
        let absorbed = match (graph.op(node), graph.operands(node)) {
            (Op::Quantize(_), &[x, ..]) if x == self.result && self.integers.is_some() => {
                self.quantization.output = quant_params_of(graph, node);
                self.quantization.output.is_some()
            }
            // Quantizers round a product before they add to it. Without the sum, its readers want
            // the bytes.
            (Op::Dequantize(_), _)
                if self.quantization.output.is_some()
                    && quant_params_of(graph, node) == self.quantization.output =>
            {
                let Some((sum, total)) = next(result).filter(|_| self.activation.is_none()) else {
                    return Ok(false);
                };
                let (Op::Binary(BinaryOp::Add), &[a, b]) = (graph.op(sum), graph.operands(sum))
                else {
                    return Ok(false);
                };
                if a == b || !self.take_residual(compiler, if a == result { b } else { a }) {
                    return Ok(false);
                }
                self.quantization.rounding = self.quantization.output.take();
                self.nodes.push(node);
                (node, result) = (sum, total);
                true
            }
            (&Op::Binary(op), &[a, b]) if self.activation.is_some() && self.integers.is_none() => {
                self.absorb_rescaling(compiler, op, if a == self.result { b } else { a })?
            }
            _ if self.activation.is_some() => false,
            (Op::Cast(cast), _) => fact.dtype() == DType::I32 && cast.to == DType::F32,
            _ if !is_float(fact.dtype()) || graph.fact(result).dtype() != fact.dtype() => false,
            (&Op::Unary(op), _) if Function::Unary(op).is_supported() => {
                self.activation.replace(op).is_none()
            }
            (&Op::Binary(op), &[a, b]) if a != b && (a == self.result || op.is_commutative()) => {
                self.quantization.rounding.is_none()
                    && self.absorb_binary(compiler, op, if a == self.result { b } else { a })?
            }
            _ => false,
        };
        if absorbed {
            self.nodes.push(node);
            self.result = result;
        }
        Ok(absorbed)
    }

    /// Takes a term that has the result's shape, or else a whole row of it.
    fn take_residual(&mut self, compiler: &Compiler<'_>, term: ValueId) -> bool {
        let graph = compiler.graph;
        let is_row = || self.is_per_column(graph, term) && graph.fact(term).scalar().is_none();
        if self.residual.is_some()
            || !(graph.fact(term).shape() == graph.fact(self.result).shape() || is_row())
        {
            return false;
        }
        let bytes = compiler
            .dequantized(term, self.nodes[0])
            .filter(|_| self.integers.is_some() && !is_row());
        (self.residual, self.quantization.residual) = (
            Some(bytes.map_or(term, |(bytes, _)| bytes)),
            bytes.map(|(_, quant_params)| quant_params),
        );
        true
    }

    fn absorb_binary(
        &mut self,
        compiler: &mut Compiler<'_>,
        op: BinaryOp,
        other: ValueId,
    ) -> Result<bool> {
        let graph = compiler.graph;
        if !matches!(
            op,
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div
        ) {
            return Ok(false);
        }
        if !self.is_per_column(graph, other) {
            return Ok(op == BinaryOp::Add && self.take_residual(compiler, other));
        }
        if !compiler.stages.is_constant(graph, other) {
            let slot = match op {
                BinaryOp::Mul if self.bias.is_none() && self.residual.is_none() => &mut self.scale,
                BinaryOp::Add
                    if self.bias.is_some()
                        && graph.fact(other).shape() == graph.fact(self.result).shape() =>
                {
                    return Ok(self.take_residual(compiler, other));
                }
                BinaryOp::Add => &mut self.bias,
                _ => return Ok(false),
            };
            return Ok(slot.is_none() && slot.replace(PerColumn::Computed(other)).is_none());
        }
        let numbers = compiler.constants.floats(graph, other)?;
        // Constants are merged only while that changes nothing but the rounding.
        let merged = |old: &Option<PerColumn>, neutral: f32, combine: fn(f64, f64) -> f64| {
            let old = match old {
                None => &vec![neutral; self.columns],
                Some(PerColumn::Fixed(old)) => old,
                Some(PerColumn::Computed(_)) => return None,
            };
            let narrowed = |x: f64| Some(x as f32).filter(|narrow| narrow.is_normal() || x == 0.0);
            let merge = |(&a, &b): (&f32, &f32)| {
                narrowed(b.into()).and(narrowed(combine(a.into(), b.into())))
            };
            old.iter()
                .zip(numbers.iter().cycle())
                .map(merge)
                .collect::<Option<_>>()
                .map(PerColumn::Fixed)
        };
        if matches!(op, BinaryOp::Add | BinaryOp::Sub) {
            if numbers.iter().any(|term| term.abs() > LARGEST_BIAS) {
                return Ok(false);
            }
            let bias = merged(
                &self.bias,
                0.0,
                if op == BinaryOp::Add {
                    |a, b| a + b
                } else {
                    |a, b| a - b
                },
            );
            return Ok(bias.map(|bias| self.bias = Some(bias)).is_some());
        }
        let combine: fn(f64, f64) -> f64 = if op == BinaryOp::Mul {
            |a, b| a * b
        } else {
            |a, b| a / b
        };
        match (
            merged(&self.scale, 1.0, combine),
            merged(&self.bias, 0.0, combine),
        ) {
            (Some(scale), Some(bias)) if self.residual.is_none() => {
                (self.scale, self.bias) = (Some(scale), self.bias.as_ref().map(|_| bias));
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// Takes a product or a sum of the activation's result and one constant number.
    fn absorb_rescaling(
        &mut self,
        compiler: &mut Compiler<'_>,
        op: BinaryOp,
        other: ValueId,
    ) -> Result<bool> {
        let graph = compiler.graph;
        let is_one_number = graph
            .fact(other)
            .shape()
            .is_some_and(|shape| shape.iter().all(|size| size.is(1)));
        if !is_one_number
            || !is_float(graph.fact(other).dtype())
            || !compiler.stages.is_constant(graph, other)
        {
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

    /// Whether a value that broadcasts against the result varies with the column at most.
    fn is_per_column(&self, graph: &Graph, value: ValueId) -> bool {
        let (shape, rank) = (
            graph.fact(value).shape().unwrap_or_default(),
            graph.fact(self.result).rank().unwrap_or(0),
        );
        let fits = |(k, size): (usize, &Dim)| {
            size.is(1) || (k + rank - shape.len() == self.axis && size.size() == Some(self.columns))
        };
        shape.iter().enumerate().all(fits)
    }

    /// The step's name, such as `Conv+Add+Relu`.
    pub fn name(&self, graph: &Graph, product: &str) -> String {
        self.nodes[1..]
            .iter()
            .fold(product.to_owned(), |name, &node| {
                name + "+" + graph.op(node).name()
            })
    }
}

impl Lowering<'_, '_> {
    /// Appends the epilogue's operands to `inputs`, for an output whose axes are in `order` with
    /// the columns last.
    pub fn epilogue(
        &mut self,
        chain: &Chain,
        order: &[usize],
        inputs: &mut Vec<View>,
    ) -> Result<Epilogue> {
        for numbers in [&chain.scale, &chain.bias].into_iter().flatten() {
            inputs.push(match numbers {
                PerColumn::Fixed(numbers) => self.stored(numbers)?,
                PerColumn::Computed(value) => {
                    let view = self.view(*value)?;
                    self.expect_broadcast(&[view.count()], &[chain.columns.into()]);
                    self.vector_of(&view, &chain.columns.into())?
                }
            });
        }
        if let Some(residual) = chain.residual {
            let (view, shape) = (self.view(residual)?, self.shape(chain.result));
            inputs.push(if view.shape == shape {
                self.fitted(
                    &view.permute(order),
                    self.stored_dtype(residual),
                    View::as_rows,
                )?
            } else {
                self.expect_broadcast(&view.shape, shape);
                self.vector_of(&view, &chain.columns.into())?
                    .with_rank(0, 2)
            });
        }
        let [has_scale, has_bias] = [&chain.scale, &chain.bias].map(Option::is_some);
        Ok(Epilogue {
            has_scale,
            has_bias,
            has_residual: chain.residual.is_some(),
            activation: chain.activation,
            rescaling: chain.rescaling,
        })
    }

    /// `length` contiguous floats, from a view of as many elements or of one.
    pub fn vector_of(&mut self, view: &View, length: &Dim) -> Result<View> {
        let flat = self.fitted(view, DType::F32, |view| view.merge(&[]))?;
        if flat.shape[0] == *length {
            return Ok(flat);
        }
        let filled = self.fresh(DType::F32, std::slice::from_ref(length), &[0]);
        self.copy(&flat, &filled);
        Ok(filled)
    }

    /// Lets the step that was just emitted write over its residual, which is the last of its
    /// `inputs`.
    pub fn allow_overwriting_residual(&mut self, epilogue: &Epilogue, inputs: usize) {
        if epilogue.has_residual && !epilogue.has_scale {
            self.draft.allow_overwriting(inputs - 1);
        }
    }
}
