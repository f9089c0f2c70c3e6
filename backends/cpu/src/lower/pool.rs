//! Pools, whose images are channels-last as [convolutions'](super::conv) are.

use tindra_ir::op::{self, BinaryOp, PoolOp, Window};
use tindra_ir::{DType, Dim, NodeId, ValueId};

use super::conv::{as_image, channels_last, stencil};
use super::quantization::sign_flip;
use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::conv::{ArgMaxPool, Pool, PoolAxis, SlidingPool, WindowSizes};
use crate::kernels::convert::is_float;
use crate::kernels::int8::QuantParams;

/// The most pixels that are averaged as one window. A plain sum of more would be slow, and then
/// inexact.
const MAX_PIXELS_IN_MEAN: usize = 1 << 16;

fn pool_axes(pool: &op::Pool) -> impl Iterator<Item = PoolAxis> {
    pool.kernel
        .iter()
        .enumerate()
        .map(|(axis, &kernel)| PoolAxis {
            window: pool.window.clone(),
            axis,
            kernel,
        })
}

impl Lowering<'_, '_> {
    pub fn lower_pool(&mut self, pool: &op::Pool, node: NodeId) -> Lowered {
        let x = self.graph.operands(node)[0];
        let result = self.graph.results(node)[0];
        let dtype = self.graph.fact(x).dtype();

        if is_float(dtype) && self.is_better_by_axis(pool, x) {
            return self.lower_pool_by_axis(pool, x, result);
        }
        let taps = pool.kernel.iter().copied().fold(1, usize::saturating_mul);
        let would_drift = pool.op != PoolOp::Max && taps > MAX_PIXELS_IN_MEAN;
        if pool.kernel.len() > 3 || !Pool::supports(pool.op) || would_drift {
            return Ok(false);
        }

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

    /// Whether to pool along one axis after another. That is faster if windows overlap much, or if
    /// a pixel fills little of a vector, and more exact if they are large.
    fn is_better_by_axis(&self, pool: &op::Pool, x: ValueId) -> bool {
        let axes = || pool_axes(pool);
        let taps = axes().fold(1, |taps, along| along.kernel.saturating_mul(taps));
        let strides = axes().fold(1, |all, along| {
            pool.window.stride(along.axis).saturating_mul(all)
        });
        let has_few_channels = self.shape(x)[1].size().is_some_and(|channels| channels < 4);
        let is_wide = taps > 1024 || (taps > 36 && taps / strides >= 9);
        let has_other_kernel = pool.kernel.len() <= 3 && Pool::supports(pool.op);
        let can_slide = (Pool::supports(pool.op) || pool.op == PoolOp::Sum)
            && axes().all(|along| along.span() <= PoolAxis::LONGEST_SPAN);
        can_slide && (is_wide || has_few_channels || !has_other_kernel)
    }

    fn lower_pool_by_axis(&mut self, pool: &op::Pool, x: ValueId, result: ValueId) -> Lowered {
        let shape = self.shape(result);
        let is_max = pool.op == PoolOp::Max;
        let is_average = matches!(pool.op, PoolOp::Average | PoolOp::AverageWithPadding);
        let mut view = self.view(x)?;
        let mut divisor: Option<View> = None;
        for along in pool_axes(pool) {
            let axis = 2 + along.axis;
            if along.kernel == 1
                && view.shape[axis] == shape[axis]
                && pool.window.stride(along.axis) == 1
            {
                continue;
            }

            // An average divides once, at the end, by the product of the windows' sizes.
            if is_average {
                let sizes = self.new_buffer(DType::F32, &shape[axis..=axis], &[0]);
                let kernel = WindowSizes {
                    along: along.clone(),
                    counts_padding: pool.op == PoolOp::AverageWithPadding,
                };
                let inputs = vec![self.size_operand(&view.shape[axis])?];
                self.emit("WindowSizes", kernel, inputs, sizes.clone());
                let sizes = sizes.with_rank(1, shape.len() - axis);
                divisor = Some(match divisor {
                    None => sizes,
                    Some(mut earlier) => {
                        let own_axis = earlier.rank() - sizes.rank();
                        earlier.shape[own_axis] = shape[axis].clone();
                        earlier.strides[own_axis] = 0.into();
                        self.combined(BinaryOp::Mul, &earlier, &sizes, DType::F32)
                    }
                });
            }
            let kernel = SlidingPool { along, is_max };
            let resized = (axis, &shape[axis]);
            view = self.resample_along(
                &view,
                DType::F32,
                resized,
                Vec::new(),
                pool.op.name(),
                kernel,
            )?;
        }
        if let Some(divisor) = divisor {
            view = self.combined(BinaryOp::Div, &view, &divisor, DType::F32);
        }
        self.define(result, view)
    }

    pub fn lower_arg_max_pool(
        &mut self,
        pool: &op::Pool,
        column_major: bool,
        node: NodeId,
    ) -> Lowered {
        let x = self.view(self.graph.operands(node)[0])?;
        let result = self.graph.results(node)[0];
        if pool.kernel.len() > 3 || !(is_float(x.dtype) || sign_flip(x.dtype).is_some()) {
            return Ok(false);
        }
        let x = self.fit_or_copy(&x, DType::F32, |view| Some(view.clone()))?;
        let output = self.new_buffer(DType::I64, self.shape(result), &row_major(x.rank()));
        let kernel = ArgMaxPool {
            stencil: stencil(&pool.window, &pool.kernel),
            column_major,
        };
        let by_plane = output.merge(&[1, 2]).expect("it is dense");
        self.emit("ArgMaxPool", kernel, vec![as_image(&x)], by_plane);
        self.define(result, output)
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
