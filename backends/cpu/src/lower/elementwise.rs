//! Element-wise nodes. The result takes the layout of its main operand, so that layouts carry
//! through them.

use std::collections::HashMap;

use tindra_backend::Result;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use super::quantization::conversion;
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::convert::{is_float, is_integer, reads_as_float};
use crate::kernels::elementwise::{Elementwise, Flat};
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::integer::Integer;

fn function_of(op: &Op) -> Option<Function> {
    match op {
        Op::Unary(op) => Some(Function::Unary(*op)),
        Op::Binary(op) => Some(Function::Binary(*op)),
        Op::Where => Some(Function::Select),
        Op::Cast(_) => Some(Function::Copy),
        _ => None,
    }
}

/// What a node computes, if `f32` is exact enough for it.
pub fn float_function(graph: &Graph, node: NodeId) -> Option<Function> {
    if let Some(function) = conversion(graph, node) {
        return graph.operands(node)[1..]
            .iter()
            .all(|&parameter| is_number(graph, parameter))
            .then_some(function);
    }
    let function = function_of(graph.op(node)).filter(|function| function.is_supported())?;
    let dtype = |k: usize| graph.fact(graph.operands(node)[k]).dtype();
    let (result, is_held) = (graph.fact(graph.results(node)[0]).dtype(), |dtype| {
        is_float(dtype) || dtype == DType::Bool
    });
    let suits = match function {
        Function::Copy if is_held(dtype(0)) => reads_as_float(result),
        Function::Copy => reads_as_float(dtype(0)) && result == DType::F32,
        Function::Select => is_held(result),
        Function::Binary(BinaryOp::Pow) => {
            is_float(result) && is_exponent(graph, graph.operands(node)[1])
        }
        Function::Unary(UnaryOp::Not) => dtype(0) == DType::Bool,
        _ => is_held(dtype(0)),
    };
    suits.then_some(function)
}

/// Whether a value can be an exponent as `f32`. A large integer would round, and the sign of a
/// power with it.
fn is_exponent(graph: &Graph, value: ValueId) -> bool {
    let fact = graph.fact(value);
    match fact.dtype() {
        DType::I32 | DType::I64 => fact
            .scalar()
            .is_some_and(|power| power.abs() <= f64::from(1 << f32::MANTISSA_DIGITS)),
        other => reads_as_float(other),
    }
}

/// Whether the node's result is right without being converted and stored.
pub fn can_stay_in_register(graph: &Graph, node: NodeId) -> bool {
    !matches!(graph.op(node), Op::Cast(cast) if cast.to != DType::F32)
}

/// Whether a value is a constant of one element, which a formula holds itself.
pub fn is_number(graph: &Graph, value: ValueId) -> bool {
    graph.fact(value).scalar().is_some()
}

impl Lowering<'_, '_> {
    pub fn lower_elementwise(&mut self, node: NodeId) -> Lowered {
        let (graph, result) = (self.graph, self.graph.results(node)[0]);
        if float_function(graph, node).is_some() {
            return self.lower_formula(&[node]).map(|()| true);
        }
        let (operands, is_integer) = (graph.operands(node), |&x: &ValueId| {
            is_integer(graph.fact(x).dtype())
        });
        let function = function_of(graph.op(node)).filter(|&function| Integer::supports(function));
        let Some(function) = function.filter(|_| operands.iter().chain([&result]).all(is_integer))
        else {
            return Ok(false);
        };
        let views = self.views_of(operands)?;
        let (inputs, output) = self.align(views, result, graph.fact(result).dtype())?;
        let dtypes = inputs
            .iter()
            .chain([&output])
            .map(|view| view.dtype)
            .collect();
        self.emit(
            graph.op(node).name(),
            Integer { function, dtypes },
            inputs,
            output,
        );
        Ok(true)
    }

    pub fn lower_formula(&mut self, nodes: &[NodeId]) -> Result<()> {
        let (graph, last) = (self.graph, nodes[nodes.len() - 1]);
        let (mut formula, mut slots, mut operands) =
            (Formula::default(), HashMap::new(), Vec::new());
        for &node in nodes {
            let mut arguments = Vec::new();
            for &operand in graph.operands(node) {
                arguments.push(*slots.entry(operand).or_insert_with(|| {
                    if let Some(number) = graph.fact(operand).scalar() {
                        return formula.number(number as f32);
                    }
                    let (input, bytes) = (
                        Slot::Input(operands.len()),
                        self.compiler.dequantized(operand, node),
                    );
                    operands.push(bytes.map_or(operand, |(bytes, _)| bytes));
                    let Some((_, quant_params)) = bytes else {
                        return input;
                    };
                    let zero_point =
                        f32::from(quant_params.zero_point) - f32::from(quant_params.flip);
                    let parameters = [
                        formula.number(quant_params.scale),
                        formula.number(zero_point),
                    ];
                    formula.push(Function::Dequantize, &[input, parameters[0], parameters[1]])
                }));
            }
            let slot = match float_function(graph, node).expect("only such nodes are grouped") {
                Function::Copy if node != last => arguments[0],
                function => formula.push(function, &arguments),
            };
            slots.insert(graph.results(node)[0], slot);
        }
        let result = graph.results(last)[0];
        // A cast must round, and what leaves the segment must have its own type in the end.
        let is_stored_as_written = matches!(graph.op(last), Op::Cast(_)) || self.escapes(result);
        let dtype = if is_stored_as_written {
            graph.fact(result).dtype()
        } else {
            self.stored_dtype(result)
        };
        let name = nodes
            .iter()
            .map(|&node| graph.op(node).name())
            .collect::<Vec<_>>()
            .join("+");
        let views = self.views_of(&operands)?;
        self.emit_formula(&name, formula, views, result, dtype)
    }

    pub fn views_of(&mut self, values: &[ValueId]) -> Result<Vec<View>> {
        values.iter().map(|&value| self.view(value)).collect()
    }

    pub fn emit_formula(
        &mut self,
        name: &str,
        formula: Formula,
        operands: Vec<View>,
        result: ValueId,
        dtype: DType,
    ) -> Result<()> {
        let (inputs, output) = self.align(operands, result, dtype)?;
        let (count, all) = (inputs.len(), || inputs.iter().chain([&output]));
        let flatten = |view: &View| {
            (view.dtype == DType::F32 && view.shape == output.shape).then(|| view.merge(&[]))?
        };
        match (formula.instructions.len() == 1)
            .then(|| all().map(flatten).collect::<Option<Vec<_>>>())
            .flatten()
        {
            Some(mut flat) => {
                let output = flat.remove(count);
                self.emit(name, Flat(formula), flat, output);
            }
            None => self.emit(
                name,
                Elementwise::new(formula, all().map(|view| view.dtype).collect()),
                inputs,
                output,
            ),
        }
        (0..count).for_each(|input| self.draft.allow_overwriting(input));
        Ok(())
    }

    /// The operands and room for the result, with their axes in the order of the result's memory.
    fn align(
        &mut self,
        operands: Vec<View>,
        result: ValueId,
        dtype: DType,
    ) -> Result<(Vec<View>, View)> {
        let shape = self.shape(result);
        operands
            .iter()
            .for_each(|view| self.expect_broadcast(&view.shape, shape));
        let views: Vec<View> = operands
            .into_iter()
            .map(|view| view.with_rank(0, shape.len()))
            .collect();
        let weight = |view: &&View| {
            (
                (0..view.rank())
                    .filter(|&axis| !view.is_broadcast_along(axis))
                    .count(),
                self.draft.is_in_arena(view),
            )
        };
        let order = views
            .iter()
            .rev()
            .max_by_key(weight)
            .map_or_else(|| row_major(shape.len()), |main| self.order_of(main));
        let inner = order.iter().copied().rfind(|&axis| !shape[axis].is(1));
        let output = self.allocate(result, dtype, &order, &|view| {
            inner.is_none_or(|axis| view.is_contiguous_along(axis))
        });
        let mut inputs = Vec::new();
        for view in views {
            let is_transposed = inner.is_some_and(|inner| {
                let is_unit = |axis: usize| view.strides[axis].is(1) && !view.shape[axis].is(1);
                !view.is_broadcast_along(inner) && !is_unit(inner) && (0..view.rank()).any(is_unit)
            });
            inputs.push(
                if is_transposed {
                    self.copy_of(&view, view.dtype, &order)?
                } else {
                    view
                }
                .permute(&order),
            );
        }
        Ok((inputs, output.permute(&order)))
    }
}
