//! Pools, whose images are channels-last as [convolutions'](super::conv) are.

use tindra_ir::op::{self, PoolOp, Window};
use tindra_ir::{DType, Dim, NodeId};

use super::conv::{channels_last, stencil};
use super::quantization::sign_flip;
use super::segment::{Lowered, Lowering};
use crate::kernels::conv::Pool;
use crate::kernels::convert::is_float;
use crate::kernels::int8::QuantParams;

/// The most pixels that are averaged as one window. A plain sum of more would be slow, and then
/// inexact.
const MAX_PIXELS_IN_MEAN: usize = 1 << 16;

impl Lowering<'_, '_> {
    pub fn lower_pool(&mut self, pool: &op::Pool, node: NodeId) -> Lowered {
        if pool.kernel.len() > 3 || !Pool::supports(pool.op) {
            return Ok(false);
        }
        let x = self.graph.operands(node)[0];
        let result = self.graph.results(node)[0];
        let dtype = self.graph.fact(x).dtype();

        // Choose what the kernel reads: floats, or 8-bit integers with these parameters.
        let is_max = pool.op == PoolOp::Max;
        let (input, quant_params) = if is_max && let Some(flip) = sign_flip(dtype) {
            // The greatest integer is the same under any scale and zero point.
            (
                x,
                Some(QuantParams {
                    flip,
                    ..QuantParams::UNSIGNED
                }),
            )
        } else if !is_float(dtype) {
            return Ok(false);
        } else if !is_max && let Some((bytes, params)) = self.compiler.quantized_source(x, node) {
            (bytes, Some(params))
        } else {
            (x, None)
        };

        let image = self.image(input)?;
        let order = channels_last(pool.kernel.len() + 2);
        let output = self.allocate_rows(result, &order, order.len() - 1);
        let prefix = if quant_params.is_some() { "Int8" } else { "" };
        let name = format!("{prefix}{}", pool.op.name());
        let kernel = Pool {
            op: pool.op,
            stencil: stencil(&pool.window, &pool.kernel),
            quant_params,
        };
        self.emit(&name, kernel, vec![image], output);
        Ok(true)
    }

    /// Lowers a mean over `axes` as a global average pool of 8-bit integers, if those are all the
    /// spatial axes of a channels-last image that was just dequantized.
    pub fn lower_int8_mean(&mut self, axes: &[usize], node: NodeId) -> Lowered {
        let x = self.graph.operands(node)[0];
        let result = self.graph.results(node)[0];
        let Some((bytes, params)) = self.compiler.quantized_source(x, node) else {
            return Ok(false);
        };
        let shape = self.shape(x);
        let is_image = (3..=5).contains(&shape.len());
        let are_spatial_axes = axes.len() + 2 == shape.len() && axes.iter().all(|&axis| axis >= 2);
        if !is_image || !are_spatial_axes {
            return Ok(false);
        }

        // The window is the whole image, whose size must therefore be fixed.
        let (batch_and_channels, spatial) = shape.split_at(2);
        let Some(window) = spatial.iter().map(Dim::size).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let pixels = window.iter().copied().fold(1, usize::saturating_mul);
        if !(1..=MAX_PIXELS_IN_MEAN).contains(&pixels) || !self.view(bytes)?.is_contiguous_along(1)
        {
            return Ok(false);
        }

        let image = self.image(bytes)?;
        let output = self.new_buffer(DType::F32, batch_and_channels, &[0, 1]);
        let kernel = Pool {
            op: PoolOp::Average,
            stencil: stencil(&Window::default(), &window),
            quant_params: Some(params),
        };
        self.emit("Int8AveragePool", kernel, vec![image], output.clone());
        let reshaped = output
            .reshape(self.shape(result))
            .expect("a dense buffer takes any shape");
        self.define(result, reshaped)
    }
}
