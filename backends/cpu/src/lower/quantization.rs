//! Conversions between floats and small integers.

use tindra_backend::Step;
use tindra_ir::op::{Quantization, resolve_axis};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::segment::{Lowered, Lowering};
use super::view::row_major;
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::int8::{DynamicQuantize, QuantParams};

/// What makes elements of this type unsigned bytes, if they are bytes.
pub fn flip_of(dtype: DType) -> Option<u8> {
    match dtype {
        DType::U8 => Some(0),
        DType::I8 => Some(0x80),
        _ => None,
    }
}

/// What a `Quantize` or a `Dequantize` computes, if it is between `f32` and small integers.
pub fn conversion(graph: &Graph, node: NodeId) -> Option<Function> {
    let &[_, scale, zero_point] = graph.operands(node) else {
        return None;
    };
    let (low, high) = match graph.fact(zero_point).dtype() {
        DType::I8 => (i8::MIN.into(), i8::MAX.into()),
        DType::U8 => (0.0, u8::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::U16 => (0.0, u16::MAX.into()),
        _ => return None,
    };
    match graph.op(node) {
        _ if graph.fact(scale).dtype() != DType::F32 => None,
        Op::Quantize(_) => Some(Function::Quantize(low, high)),
        Op::Dequantize(_) => Some(Function::Dequantize),
        _ => None,
    }
}

/// The quantization parameters of such a node, if it has one constant scale and zero point, and its integers are
/// bytes.
pub fn quant_params_of(graph: &Graph, node: NodeId) -> Option<QuantParams> {
    conversion(graph, node)?;
    let [scale, zero_point] = [1, 2].map(|k| graph.fact(graph.operands(node)[k]));
    let (flip, scale) = (flip_of(zero_point.dtype())?, scale.scalar()? as f32);
    let zero_point = zero_point.scalar()? as i32 as u8 ^ flip;
    // Kernels multiply by the inverse, and by up to 255 steps.
    (1e-35..1e35).contains(&scale).then_some(QuantParams {
        scale,
        zero_point,
        flip,
    })
}

impl Compiler<'_> {
    /// The bytes that a value was just made of, if `reader` can take those instead.
    pub fn dequantized(&self, value: ValueId, reader: NodeId) -> Option<(ValueId, QuantParams)> {
        let node = self
            .graph
            .producer(value)
            .filter(|&node| matches!(self.graph.op(node), Op::Dequantize(_)))?;
        let quant_params = quant_params_of(self.graph, node)?;
        (self.options.optimize() && self.stages.place(node) == self.stages.place(reader))
            .then_some((self.graph.operands(node)[0], quant_params))
    }
}

impl Lowering<'_, '_> {
    /// A conversion whose parameters are computed, or vary along an axis.
    pub fn lower_quantization(&mut self, spread: &Quantization, node: NodeId) -> Lowered {
        let (graph, operands, result) = (
            self.graph,
            self.graph.operands(node),
            self.graph.results(node)[0],
        );
        let (Some(function), 0, shape) =
            (conversion(graph, node), spread.block, self.shape(result))
        else {
            return Ok(false);
        };
        let mut views = self.views_of(operands)?;
        for view in &mut views[1..] {
            *view = match resolve_axis(spread.axis, shape.len()) {
                _ if view.count().is(1) => view.first_element(),
                Ok(axis) if view.rank() == 1 => view.clone().with_rank(1, shape.len() - axis),
                // The axis does not matter if the parameter turns out to have one element.
                _ => return Ok(false),
            };
        }
        let mut formula = Formula::default();
        formula.push(function, &[0, 1, 2].map(Slot::Input));
        self.emit_formula(
            graph.op(node).name(),
            formula,
            views,
            result,
            graph.fact(result).dtype(),
        )
        .map(|()| true)
    }

    pub fn lower_dynamic_quantize(&mut self, node: NodeId) -> Lowered {
        let input = self.as_written(self.graph.operands(node)[0])?;
        let mut outputs = Vec::new();
        for &result in self.graph.results(node) {
            let shape = self.shape(result);
            let view = self.fresh(
                self.graph.fact(result).dtype(),
                shape,
                &row_major(shape.len()),
            );
            outputs.push(view.clone());
            self.views.insert(result, view);
        }
        self.draft.push(
            Step::new("DynamicQuantize", self.label()),
            Box::new(DynamicQuantize),
            vec![input],
            outputs,
        );
        Ok(true)
    }
}
