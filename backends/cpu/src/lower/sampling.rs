//! GridSample and the pools of regions, which read an image where data says, and random numbers.

use tindra_ir::op::{self, Distribution, Interpolation, PadMode, RoiMode};
use tindra_ir::{DType, Dim, ValueId};

use super::segment::{Lowered, Lowering};
use super::view::{View, row_major};
use crate::kernels::convert::is_float;
use crate::kernels::grid_sample::{GridSample, MAX_AXES};
use crate::kernels::random::Random;
use crate::kernels::roi_pool::RoiPool;

/// With fewer channels than this, a pixel fills too little of a vector to transpose an image for.
const MANY_CHANNELS: usize = 8;

impl Lowering<'_, '_> {
    pub fn lower_grid_sample(
        &mut self,
        sample: &op::GridSample,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, grid] = operands else {
            return Ok(false);
        };
        let shape = self.shape(result);
        let axes = shape.len() - 2;
        let has_kernel = matches!(
            sample.interpolation,
            Interpolation::Nearest(_) | Interpolation::Linear | Interpolation::Cubic(_)
        ) && matches!(
            sample.padding,
            PadMode::Constant | PadMode::Edge | PadMode::Reflect
        );
        let grid_dtype = self.stored_dtype(grid);
        let has_usual_types =
            is_float(self.graph.fact(x).dtype()) && matches!(grid_dtype, DType::F32 | DType::F64);
        if !has_kernel || !has_usual_types || axes > MAX_AXES {
            return Ok(false);
        }

        // The grid becomes `[batch, points, axes]`.
        let grid = self.view(grid)?;
        self.expect_equal(&grid.shape[0], &shape[0]);
        self.expect_equal(&grid.shape[axes + 1], &axes.into());
        let points: Dim = shape[2..].iter().product();
        let grid_shape = [
            grid.shape[0].clone(),
            points.clone(),
            grid.shape[axes + 1].clone(),
        ];
        let grid = self.fit_or_copy(&grid, grid_dtype, |view| view.reshape(&grid_shape))?;

        // Vectors of channels pay for a transpose, unless most pixels are never read.
        let mut image = self.view(x)?;
        let typical = |size: &Dim| self.compiler.stages.typical.size(size).unwrap_or(0);
        let pixels = image.shape[2..].iter().product();
        let is_dense = typical(&points) >= typical(&pixels) / 2;
        let is_channels_last =
            typical(&shape[1]) >= MANY_CHANNELS && (is_dense || image.is_contiguous_along(1));
        if is_channels_last {
            image = self.contiguous_along(x, 1)?;
        }
        let image = self.fit_or_copy(&image, DType::F32, |view| Some(view.clone()))?;

        let order: &[usize] = if is_channels_last {
            &[0, 2, 1]
        } else {
            &[0, 1, 2]
        };
        let output = self.new_buffer(
            DType::F32,
            &[shape[0].clone(), shape[1].clone(), points],
            order,
        );
        self.emit(
            "GridSample",
            GridSample(*sample),
            vec![image, grid],
            output.clone(),
        );
        let reshaped = self.fit_or_copy(&output, DType::F32, |view| view.reshape(shape))?;
        self.define(result, reshaped)
    }

    pub fn lower_roi_pool(
        &mut self,
        pool: &op::RoiPool,
        operands: &[ValueId],
        result: ValueId,
    ) -> Lowered {
        let &[x, regions, images] = operands else {
            return Ok(false);
        };
        let has_kernel = matches!(
            pool.mode,
            RoiMode::AlignAverage | RoiMode::AlignMax | RoiMode::Max
        );
        if !has_kernel || !is_float(self.graph.fact(x).dtype()) {
            return Ok(false);
        }
        let shape = self.shape(result);
        self.expect_shape(self.shape(regions), &[shape[0].clone(), 4.into()]);
        self.expect_shape(self.shape(images), &shape[..1]);

        let channels_last = [0, 2, 3, 1];
        let inputs = vec![
            self.contiguous_along(x, 1)?.permute(&channels_last),
            self.row_major_view(regions, DType::F32)?,
            self.row_major_view(images, DType::I64)?,
        ];
        let output = self.new_buffer(DType::F32, shape, &channels_last);
        let by_bin = output
            .permute(&channels_last)
            .merge(&[1, 3])
            .expect("it is dense");
        let name = if pool.mode == RoiMode::Max {
            "MaxRoiPool"
        } else {
            "RoiAlign"
        };
        self.emit(name, RoiPool(*pool), inputs, by_bin);
        self.define(result, output)
    }

    pub fn lower_random(&mut self, random: &op::Random, result: ValueId) -> Lowered {
        let has_kernel = matches!(
            random.distribution,
            Distribution::Uniform | Distribution::Normal
        );
        if !has_kernel || random.dtype != DType::F32 {
            return Ok(false);
        }
        let shape = self.shape(result);
        let output: View = self.new_buffer(DType::F32, shape, &row_major(shape.len()));
        self.emit("Random", Random(random.clone()), Vec::new(), output.clone());
        self.define(result, output)
    }
}
