//! Operators on weights that are quantized in blocks, and packed several to a byte.

use tindra_ir::op::resolve_axis;
use tindra_ir::{Constant, DType, Tensor};

use super::DOMAIN;
use super::blocks::{BlockedMatrix, code_type, middle, unpack};
use super::constant_bytes::{decoded, reinterpreted, with_nibbles_swapped};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};
use crate::operators::{Operator, one};

pub const TABLE: &[Operator] = &[
    one(
        "GatherBlockQuantized",
        "bits block_size gather_axis quantize_axis",
        gather_block_quantized,
    )
    .of(DOMAIN)
    .ignoring("bits"),
    one(
        "MatMulBnb4",
        "K N block_size quant_type training_mode transB",
        matmul_bnb4,
    )
    .of(DOMAIN)
    .ignoring("training_mode")
    .but("constant weights"),
    one(
        "MatMulNBits",
        "K N accuracy_level bits block_size weight_prepacked",
        matmul_n_bits,
    )
    .of(DOMAIN)
    .but("no `weight_prepacked`; 2, 4 or 8 `bits`"),
];

/// The unsigned type that the attribute `bits` gives.
fn packed_dtype(n: &Node<'_, '_>) -> Result<DType> {
    code_type("bits", n.int("bits").unwrap_or(4))
}

/// The rows, the depth and the block size of the weights.
fn matrix_sizes(n: &Node<'_, '_>) -> Result<[usize; 3]> {
    let sizes @ [rows, _, block_size] =
        ["N", "K", "block_size"].map(|name| n.required(name, Node::count));
    ensure!(
        rows > 0 && block_size > 0,
        "N and block_size must be positive"
    );
    Ok(sizes)
}

/// `A` times the transpose of an `[N, K]` matrix that is quantized in blocks along K.
fn matmul_n_bits<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    n.refuse_flag("weight_prepacked")?;
    let ([a, b, scales], [zero_points, g_idx, bias]) = n.required_and_optional();
    let [rows, depth, block_size] = matrix_sizes(n)?;
    let matrix = BlockedMatrix {
        rows,
        depth,
        block_size,
        dtype: packed_dtype(n)?,
    };
    let product = n.product(true, n.int("accuracy_level") == Some(4));
    // Empty weights stand for a projection that is left out.
    if b.shape().product().is_known_to_be(0) {
        return Ok(a.zeros(list![a.sizes(0, -1), rows as i64]).plus(bias));
    }
    let weights = matrix.dequantize(n, [b, scales], zero_points, g_idx)?;
    Ok(a.apply(product, &[weights]).plus(bias))
}

/// The numbers that the codes of bitsandbytes' FP4 stand for, in twelfths. The top bit is the sign.
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The numbers that the codes of NF4 stand for: quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The blocks here run on from one row into the next, and a byte's first code is in its high bits.
fn matmul_bnb4<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [a, b, absmax] = n.required_inputs();
    let [rows, depth, block_size] = matrix_sizes(n)?;
    let levels: [f32; 16] = match n.required("quant_type", Node::int) {
        0 => std::array::from_fn(|code| {
            let sign = if code < 8 { 1.0 } else { -1.0 };
            sign * FP4_TWELFTHS[code % 8] / 12.0
        }),
        1 => NF4,
        other => return Err(unsupported!("attribute \"quant_type\" of {other}")),
    };
    let (Some(codes), Some(absmax)) = (b.constant(), absmax.constant()) else {
        return Err(unsupported!("weights that are not constant"));
    };
    let absmax = absmax.load()?.to_floats()?;
    let count = rows.saturating_mul(depth);
    ensure!(
        codes.byte_length() >= count.div_ceil(2) && absmax.len() >= count.div_ceil(block_size),
        "B or absmax is too short for {count} weights"
    );

    // Shorter blocks, which repeat a scale, end where the rows do.
    let divides_both =
        |length: &usize| depth.is_multiple_of(*length) && block_size.is_multiple_of(*length);
    let length = [256, 128, 64, 32, 16]
        .into_iter()
        .find(divides_both)
        .unwrap_or(1);
    let scales = decoded(&[rows, depth / length, 1], move |first, scales| {
        for (block, scale) in (first..).zip(scales) {
            *scale = absmax[block * length / block_size] as f32;
        }
        Ok(())
    })?;
    let codes = n.constant(with_nibbles_swapped(
        codes,
        &[rows, depth / length, length],
    )?);
    let levels = n.constant(Tensor::vector(levels.to_vec()));
    let weights = levels.gather(codes.cast(DType::I32), 0) * n.constant(scales);
    let weights = weights
        .reshape(list![rows as i64, depth as i64])
        .cast(a.dtype());
    Ok(if n.flag("transB", true) {
        a.matmul_transposed(weights)
    } else {
        a.matmul(weights)
    })
}

/// A table, or its zero points, with the type of the elements if they are packed into its bytes.
#[derive(Clone, Copy)]
struct Table<'a> {
    stored: Term<'a>,
    packed: Option<DType>,
}

impl<'a> Table<'a> {
    /// `is_last_gathered` says whether the lookup is along the last axis.
    fn new(n: &Node<'_, 'a>, stored: Term<'a>, is_last_gathered: bool) -> Result<Self> {
        let dtype = stored.dtype();
        let mut table = Self {
            stored,
            packed: None,
        };
        if dtype == DType::U8 {
            table.packed = Some(packed_dtype(n)?);
        } else if matches!(dtype, DType::I4 | DType::U4) && !is_last_gathered {
            // Backends move bytes faster than halves of them.
            if let Some(bytes) = stored.constant().and_then(as_whole_bytes) {
                table.stored = n.constant(bytes?);
                table.packed = Some(dtype);
            }
        }
        Ok(table)
    }

    fn gather(self, n: &Node<'_, 'a>, indices: Term<'a>, axis: i64) -> Term<'a> {
        let picked = self.stored.gather(indices, axis);
        match self.packed {
            Some(dtype) => unpack(n, picked, dtype),
            None => picked.cast(DType::F32),
        }
    }
}

/// A constant of 4-bit elements as bytes, if its rows end where bytes do.
fn as_whole_bytes(constant: Constant) -> Option<Result<Constant>> {
    let mut shape = constant.shape().to_vec();
    let length = shape.last_mut().filter(|length| **length % 2 == 0)?;
    *length /= 2;
    Some(reinterpreted(constant, 0, DType::U8, &shape))
}

/// The table as a matrix like those of `MatMulNBits`, if it is one. Tied embeddings then have the
/// same constants as the output layer.
fn as_matrix<'a>(
    n: &Node<'_, 'a>,
    [data, scales]: [Term<'a>; 2],
    zero_points: Option<Term<'a>>,
    block_size: i64,
) -> Result<Option<BlockedMatrix>> {
    let shape_of = |x: Term<'a>| x.fact().ty().tensor().ok()?.fixed_shape();
    let is_constant = [data, scales]
        .into_iter()
        .chain(zero_points)
        .all(|x| x.stored().is_some());
    let (Some(&[rows, bytes]), DType::U8, true) =
        (shape_of(data).as_deref(), data.dtype(), is_constant)
    else {
        return Ok(None);
    };
    let dtype = packed_dtype(n)?;
    let depth = bytes * 8 / dtype.bits();
    let block_size = block_size as usize;
    let has_whole_blocks =
        rows > 0 && block_size.is_multiple_of(16) && depth.is_multiple_of(block_size);
    let has_all_scales = shape_of(scales) == Some(vec![rows, depth / block_size]);
    Ok(
        (has_whole_blocks && has_all_scales).then_some(BlockedMatrix {
            rows,
            depth,
            block_size,
            dtype,
        }),
    )
}

/// Looks up the integers and their parameters, so that only what is picked becomes floats.
fn gather_block_quantized<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let ([data, indices, scales], [zero_points]) = n.required_and_optional();
    let rank = data.known_rank()? as usize;
    let gather_axis = resolve_axis(n.int("gather_axis").unwrap_or(0), rank)? as i64;
    let quantize_axis = resolve_axis(n.int("quantize_axis").unwrap_or(1), rank)? as i64;
    let is_last_gathered = gather_axis == rank as i64 - 1;
    let table = Table::new(n, data, is_last_gathered)?;
    ensure!(
        !is_last_gathered || table.packed.is_none_or(|dtype| dtype.bits() == 8),
        "the axis along which elements are packed cannot be gathered"
    );
    // A block size of 0 makes the whole axis one block.
    let block_size = match n.count("block_size").unwrap_or(128) {
        0 => i64::MAX,
        size => size as i64,
    };

    // An index that is out of range gives zeros.
    let size = data.size(gather_axis);
    let indices = indices.cast(DType::I64);
    let indices = (indices + size).when(indices.less(0), indices);
    let is_in_range = indices.at_least(0).and(indices.less(size));
    let indices = indices.when(is_in_range, 0);
    let later_axes = vec![1; rank - 1 - gather_axis as usize];
    let is_in_range = is_in_range.reshape(list![indices.shape(), later_axes]);
    if (gather_axis, quantize_axis) == (0, 1)
        && let Some(matrix) = as_matrix(n, [data, scales], zero_points, block_size)?
    {
        let weights = matrix.dequantize(n, [data, scales], zero_points, None)?;
        return Ok(weights.gather(indices, 0).when(is_in_range, 0));
    }
    let elements = table.gather(n, indices, gather_axis);

    // Bring the parameters to the elements' shape. Those of a float table may broadcast.
    let mut parameter_indices = indices;
    if gather_axis == quantize_axis {
        parameter_indices = indices / block_size;
    } else if scales.fixed_size(gather_axis) == Some(1) {
        parameter_indices = indices.zeros(list![indices.shape()]);
    }
    let picked_scales = scales.gather(parameter_indices, gather_axis);
    let spread = |parameters: Term<'a>| {
        // The indices' axes have replaced one, so those after it are counted from the back.
        let axis = match quantize_axis.cmp(&gather_axis) {
            std::cmp::Ordering::Equal => return parameters,
            std::cmp::Ordering::Less => quantize_axis,
            std::cmp::Ordering::Greater => quantize_axis - rank as i64,
        };
        parameters.gather(elements.size(axis).range_from(0) / block_size, axis)
    };
    let steps = match zero_points {
        Some(zero_points) => {
            let zero_points = Table::new(n, zero_points, is_last_gathered)?;
            let mut picked = zero_points.gather(n, parameter_indices, gather_axis);
            if !is_last_gathered {
                // Rows of packed zero points are padded to whole bytes.
                picked = picked.slice(-1, 0, picked_scales.size(-1));
            }
            elements - spread(picked)
        }
        None if data.dtype() == DType::U8 => elements - middle(packed_dtype(n)?),
        None => elements,
    };
    let y = steps * spread(picked_scales.cast(DType::F32));
    Ok(y.when(is_in_range, 0).cast(scales.dtype()))
}
