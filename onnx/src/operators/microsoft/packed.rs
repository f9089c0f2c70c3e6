//! Operators on weights that are quantized in blocks, and packed several to a byte.

use tindra_ir::op::{Quantization, resolve_axis};
use tindra_ir::{Constant, DType, Op, Tensor};

use super::DOMAIN;
use super::constant_bytes::{decoded, reinterpreted};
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
    .but("constant weights; computed in floats"),
    one(
        "MatMulNBits",
        "K N accuracy_level bits block_size weight_prepacked",
        matmul_n_bits,
    )
    .of(DOMAIN)
    .ignoring("accuracy_level")
    .but("no `weight_prepacked`; 2, 4 or 8 `bits`; computed in floats at any `accuracy_level`"),
];

/// The unsigned type that the attribute `bits` gives.
fn packed_dtype(n: &Node<'_, '_>) -> Result<DType> {
    match n.int("bits").unwrap_or(4) {
        2 => Ok(DType::U2),
        4 => Ok(DType::U4),
        8 => Ok(DType::U8),
        bits => Err(unsupported!("attribute \"bits\" of {bits}")),
    }
}

/// The zero point of unsigned weights that have none.
fn middle(dtype: DType) -> f64 {
    f64::from(1 << (dtype.bits() - 1))
}

/// The elements of type `dtype` that bytes hold along their last axis, lowest bits first, as `f32`.
fn unpack<'a>(n: &Node<'_, 'a>, bytes: Term<'a>, dtype: DType) -> Term<'a> {
    if dtype.bits() == 8 {
        return bytes.cast(DType::F32);
    }
    // Each byte picks its elements from a table.
    let bits = dtype.bits();
    let mut table = Vec::new();
    for byte in 0..=u8::MAX {
        for shift in (0..8).step_by(bits) {
            let at_top = byte << (8 - bits - shift);
            table.push(match dtype {
                DType::I4 => f32::from(at_top as i8 >> (8 - bits)),
                _ => f32::from(at_top >> (8 - bits)),
            });
        }
    }
    let per_byte = (8 / bits) as i64;
    let table = n
        .constant(Tensor::vector(table))
        .reshape(list![256, per_byte]);
    let elements = table.gather(bytes.cast(DType::I32), 0);
    elements.reshape(list![bytes.sizes(0, -1), bytes.size(-1) * per_byte])
}

/// What the attributes say of a matrix `[rows, depth]` that is quantized in blocks.
struct BlockedMatrix {
    rows: usize,
    depth: usize,
    block_size: usize,
}

impl BlockedMatrix {
    fn of(n: &Node<'_, '_>) -> Result<Self> {
        let [rows, depth, block_size] =
            ["N", "K", "block_size"].map(|name| n.required(name, Node::count));
        ensure!(
            rows > 0 && block_size > 0,
            "N and block_size must be positive"
        );
        Ok(Self {
            rows,
            depth,
            block_size,
        })
    }

    /// The first `length` elements of each row. Rows are padded to whole blocks, and rows of zero
    /// points to whole bytes. Constant bytes are not read, and give elements of `dtype`; any others
    /// give `f32`.
    fn unpack_rows<'a>(
        &self,
        n: &Node<'_, 'a>,
        bytes: Term<'a>,
        dtype: DType,
        length: usize,
    ) -> Result<Term<'a>> {
        let rows = self.rows;
        ensure!(
            bytes.dtype() == DType::U8,
            "{} is not bytes",
            bytes.fact().ty()
        );
        let padded = match bytes.constant() {
            Some(bytes) => {
                let total = bytes.byte_length();
                ensure!(total.is_multiple_of(rows), "{bytes:?} is not {rows} rows");
                let columns = total / rows * 8 / dtype.bits();
                n.constant(reinterpreted(bytes, 0, dtype, &[rows, columns])?)
            }
            None => unpack(n, bytes.reshape(list![rows as i64, -1]), dtype),
        };
        if padded.fixed_size(1) == Some(length as i64) {
            return Ok(padded);
        }
        Ok(padded.slice(1, 0, length as i64))
    }
}

/// `A` times the transpose of an `[N, K]` matrix that is quantized in blocks along K.
fn matmul_n_bits<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    n.refuse_flag("weight_prepacked")?;
    let ([a, b, scales], [zero_points, g_idx, bias]) = n.required_and_optional();
    let matrix = BlockedMatrix::of(n)?;
    let dtype = packed_dtype(n)?;
    let rows = matrix.rows as i64;
    // Empty weights stand for a projection that is left out.
    if b.shape().product().is_known_to_be(0) {
        return Ok(a.zeros(list![a.sizes(0, -1), rows]).plus(bias));
    }

    let blocks = matrix.depth.div_ceil(matrix.block_size);
    let per_block = |x: Term<'a>| x.reshape(list![rows, blocks as i64]);
    let quantized = matrix.unpack_rows(n, b, dtype, matrix.depth)?;
    let scales = per_block(scales);
    let zero_points = match zero_points {
        None => n.number(dtype, middle(dtype)),
        Some(packed) if packed.dtype() == DType::U8 => {
            matrix.unpack_rows(n, packed, dtype, blocks)?
        }
        Some(floats) => per_block(floats),
    };

    let suits_dequantize = quantized.dtype() == dtype && zero_points.dtype() == dtype;
    let weights = if suits_dequantize && g_idx.is_none() {
        let quantization = Quantization::blocked(1, matrix.block_size);
        quantized.apply(Op::Dequantize(quantization), &[scales, zero_points])
    } else {
        // Each column looks up the parameters of its block.
        let in_order = || quantized.size(1).range_from(0) / matrix.block_size as i64;
        let g_idx = g_idx.map(|g_idx| g_idx.slice(0, 0, matrix.depth as i64));
        let block_of_column = g_idx.unwrap_or_else(in_order);
        let by_column = |x: Term<'a>| {
            let x = x.cast(DType::F32).expand(list![scales.shape()]);
            x.gather(block_of_column, 1)
        };
        let steps = quantized.cast(DType::F32) - by_column(zero_points);
        (steps * by_column(scales)).cast(scales.dtype())
    };
    Ok(a.matmul_transposed(weights).plus(bias))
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
    let matrix = BlockedMatrix::of(n)?;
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
    let count = matrix.rows.saturating_mul(matrix.depth);
    let block_size = matrix.block_size;
    ensure!(
        codes.byte_length() >= count.div_ceil(2) && absmax.len() >= count.div_ceil(block_size),
        "B or absmax is too short for {count} weights"
    );

    let weights = decoded(&[matrix.rows, matrix.depth], move |first, elements| {
        let mut bytes = vec![0; (first % 2 + elements.len()).div_ceil(2)];
        codes.read(first / 2, &mut bytes)?;
        for (index, element) in (first..).zip(elements) {
            let byte = bytes[index / 2 - first / 2];
            let code = if index % 2 == 0 { byte >> 4 } else { byte & 15 };
            *element = levels[usize::from(code)] * absmax[index / block_size] as f32;
        }
        Ok(())
    })?;
    let weights = n.constant(weights).cast(a.dtype());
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
    let later_axes = vec![1; rank - 1 - gather_axis as usize];
    let is_in_range = is_in_range.reshape(list![indices.shape(), later_axes]);
    Ok(y.when(is_in_range, 0).cast(scales.dtype()))
}
