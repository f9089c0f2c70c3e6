//! Conversions between floats and small integers.

use tindra_ir::op::{Quantization, resolve_axis};
use tindra_ir::{DType, Graph, NodeId, Op, ValueId};

use super::Compiler;
use super::segment::{Lowered, Lowering};
use crate::kernels::formula::{Formula, Slot};
use crate::kernels::function::Function;
use crate::kernels::int8::{DynamicQuantize, QuantParams};

/// For an 8-bit integer type, the mask whose exclusive or makes its elements unsigned and keeps
/// their order. The kernels work on unsigned bytes.
pub fn sign_flip(dtype: DType) -> Option<u8> {
    match dtype {
        DType::U8 => Some(0),
        DType::I8 => Some(0x80),
        _ => None,
    }
}

/// What a `Quantize` or a `Dequantize` computes, if it is between `f32` and 8 or 16-bit integers.
pub fn conversion(graph: &Graph, node: NodeId) -> Option<Function> {
    let &[_x, scale, zero_point] = graph.operands(node) else {
        return None;
    };
    if graph.fact(scale).dtype() != DType::F32 {
        return None;
    }
    let (low, high) = match graph.fact(zero_point).dtype() {
        DType::I8 => (i8::MIN.into(), i8::MAX.into()),
        DType::U8 => (0.0, u8::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::U16 => (0.0, u16::MAX.into()),
        _ => return None,
    };
    match graph.op(node) {
        Op::Quantize(_) => Some(Function::Quantize(low, high)),
        Op::Dequantize(_) => Some(Function::Dequantize),
        _ => None,
    }
}

/// The parameters of a `Quantize` or a `Dequantize`, if its integers have 8 bits and it has one
/// constant scale and zero point.
pub fn quant_params_of(graph: &Graph, node: NodeId) -> Option<QuantParams> {
    conversion(graph, node)?;
    let &[_x, scale, zero_point] = graph.operands(node) else {
        return None;
    };
    let flip = sign_flip(graph.fact(zero_point).dtype())?;
    let zero_byte = graph.fact(zero_point).scalar()? as i32 as u8;
    let scale = graph.fact(scale).scalar()? as f32;
    // Kernels invert the scale, and multiply it by up to 255. Neither may overflow.
    if !(1e-35..1e35).contains(&scale) {
        return None;
    }
    Some(QuantParams {
        scale,
        zero_point: zero_byte ^ flip,
        flip,
    })
}

impl Compiler<'_> {
    /// The 8-bit integers that `value` was dequantized from, and their parameters, if `reader` can
    /// take those instead. For that, the `Dequantize` must be in the reader's segment.
    pub fn quantized_source(
        &self,
        value: ValueId,
        reader: NodeId,
    ) -> Option<(ValueId, QuantParams)> {
        let producer = self.graph.producer(value)?;
        let (Op::Dequantize(_), &[integers, ..]) = self.graph.definition(value)? else {
            return None;
        };
        if !self.options.optimize() || self.stages.of(producer) != self.stages.of(reader) {
            return None;
        }
        Some((integers, quant_params_of(self.graph, producer)?))
    }
}

impl Lowering<'_, '_> {
    /// Lowers a `Quantize` or a `Dequantize` whose parameters are computed, or vary along an axis.
    pub fn lower_quantization(&mut self, granularity: &Quantization, node: NodeId) -> Lowered {
        let graph = self.graph;
        let Some(function) = conversion(graph, node) else {
            return Ok(false);
        };
        // There is no kernel for parameters that change from block to block.
        if granularity.block != 0 {
            return Ok(false);
        }

        // The operands are `(x, scale, zero_point)`. Make the last two broadcast against the first.
        let result = graph.results(node)[0];
        let rank = self.shape(result).len();
        let mut views = self.views_of(graph.operands(node))?;
        for parameter in &mut views[1..] {
            if parameter.count().is(1) {
                *parameter = parameter.first_element();
            } else if parameter.rank() == 1
                && let Ok(axis) = resolve_axis(granularity.axis, rank)
            {
                *parameter = parameter.clone().with_rank(1, rank - axis);
            } else {
                // A bad axis is no error yet: the parameter may turn out to have one element.
                return Ok(false);
            }
        }

        let mut formula = Formula::default();
        formula.push(function, &[0, 1, 2].map(Slot::Input));
        let dtype = graph.fact(result).dtype();
        self.emit_formula(graph.op(node).name(), formula, views, result, dtype)?;
        Ok(true)
    }

    pub fn lower_dynamic_quantize(&mut self, node: NodeId) -> Lowered {
        let x = self.plain_view(self.graph.operands(node)[0])?;
        let outputs = self.allocate_plain_results(node);
        self.emit_with_outputs("DynamicQuantize", DynamicQuantize, vec![x], outputs);
        Ok(true)
    }
}
