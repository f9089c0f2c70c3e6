//! Operators that read an image at positions that the data gives.

use tindra_ir::DType::{self, BF16, F32, F64};
use tindra_ir::op::family::Sampling;
use tindra_ir::op::{GridSample, Interpolation, RoiMode, RoiPool};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::operators::spellings::GRID_PADDINGS;

/// The only cubic coefficient that ONNX's `GridSample` has.
const USUAL_CUBIC: f32 = -0.75;

pub fn spell<'a>(n: &IrNode<'a>, op: Sampling<'_>) -> Result<Draft<'a>> {
    match op {
        Sampling::GridSample(sample) => grid_sample(n, sample),
        Sampling::RoiPool(pool) => roi_pool(n, pool),
    }
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    match (op_type, dtype) {
        ("GridSample" | "RoiAlign" | "MaxRoiPool", BF16) => Some(Support::Since(22)),
        _ => None,
    }
}

fn grid_sample<'a>(n: &IrNode<'a>, sample: &GridSample) -> Result<Draft<'a>> {
    let [x, grid] = n.positions();
    let x_dtype = n.fact(x).dtype();
    let grid_dtype = n.fact(grid).dtype();
    // ONNX Runtime wants one type for the image and the grid, and has `f64` only from opset 20 on.
    let has_f64 = x_dtype == F64 || grid_dtype == F64;
    let is_mixed = x_dtype.is_float() && x_dtype != grid_dtype;
    let common = if has_f64 { F64 } else { F32 };
    let inputs = [x, grid].map(|index| {
        let input = n.operand(index);
        if is_mixed {
            n.cast(input, common)
        } else {
            input
        }
    });
    let is_plain = n.fact(x).rank() == Some(4) && !has_f64;
    let draft = n
        .node("GridSample", &inputs)
        .since(if is_plain { 16 } else { 20 });
    let prefix = if n.opset < 20 { "bi" } else { "" };
    let draft = match sample.interpolation {
        Interpolation::Nearest(_) => draft.text("mode", "nearest"),
        Interpolation::Linear => draft.text("mode", &format!("{prefix}linear")),
        Interpolation::Cubic(coefficient) => draft
            .text("mode", &format!("{prefix}cubic"))
            .when(coefficient != USUAL_CUBIC, |draft| {
                draft.float("cubic_coeff_a", coefficient).private()
            }),
        other => return Err(unknown(other)),
    };
    let draft = draft.flag("align_corners", sample.align_corners).choice(
        "padding_mode",
        GRID_PADDINGS,
        sample.padding,
    )?;
    if inputs[x].dtype == x_dtype {
        Ok(draft)
    } else {
        Ok(n.casting(draft.add(), x_dtype))
    }
}

fn roi_pool<'a>(n: &IrNode<'a>, pool: &RoiPool) -> Result<Draft<'a>> {
    match pool.mode {
        RoiMode::AlignAverage => Ok(roi_align(n, pool, "avg")),
        RoiMode::AlignMax => Ok(roi_align(n, pool, "max")),
        RoiMode::Max => Ok(max_roi_pool(n, pool)),
        other => Err(unknown(other)),
    }
}

fn roi_align<'a>(n: &IrNode<'a>, pool: &RoiPool, mode: &str) -> Draft<'a> {
    let [x, regions, images] = n.positions();
    let draft = n
        .node(
            "RoiAlign",
            &[n.operand(x), n.operand(regions), n.indices(images)],
        )
        .text("mode", mode)
        .float("spatial_scale", pool.scale)
        .count("output_height", pool.bins[0])
        .count("output_width", pool.bins[1])
        .count("sampling_ratio", pool.samples);
    // Before opset 16 there is no choice, and coordinates are not shifted.
    if !pool.half_pixel && n.opset < 16 {
        return draft;
    }
    let coordinates = if pool.half_pixel {
        "half_pixel"
    } else {
        "output_half_pixel"
    };
    draft
        .text("coordinate_transformation_mode", coordinates)
        .since(16)
}

fn max_roi_pool<'a>(n: &IrNode<'a>, pool: &RoiPool) -> Draft<'a> {
    let [x, regions, images] = n.wires();
    // ONNX wants the index of each region's image as its first column.
    let images = n.cast(images, regions.dtype);
    let column = n.apply("Unsqueeze", &[images, n.ints(&[1])]);
    let regions = n.node("Concat", &[column, regions]).int("axis", 1).add();
    n.node("MaxRoiPool", &[x, regions])
        .counts("pooled_shape", &pool.bins)
        .float("spatial_scale", pool.scale)
}
