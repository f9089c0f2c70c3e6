//! Matrices that are quantized in blocks along their rows, and packed several codes to a byte.

use tindra_ir::op::Quantization;
use tindra_ir::{DType, Op, Tensor};

use super::constant_bytes::view;
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};

/// The unsigned type of so many bits, which the attribute `name` gives.
pub fn code_type(name: &str, bits: i64) -> Result<DType> {
    match bits {
        2 => Ok(DType::U2),
        4 => Ok(DType::U4),
        8 => Ok(DType::U8),
        _ => Err(unsupported!("attribute {name:?} of {bits}")),
    }
}

/// The zero point of unsigned weights that have none.
pub fn middle(dtype: DType) -> f64 {
    f64::from(1 << (dtype.bits() - 1))
}

/// The elements of type `dtype` that bytes hold along their last axis, lowest bits first, as `f32`.
pub fn unpack<'a>(n: &Node<'_, 'a>, bytes: Term<'a>, dtype: DType) -> Term<'a> {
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

/// A matrix `[rows, depth]` of unsigned codes.
pub struct BlockedMatrix {
    /// At least 1, as the block size is.
    pub rows: usize,
    pub depth: usize,
    pub block_size: usize,
    pub dtype: DType,
}

impl BlockedMatrix {
    /// The real values. Constant codes give one `Dequantize`, which a backend can leave packed.
    /// `g_idx` lists the block of each column, if they are not in order.
    pub fn dequantize<'a>(
        &self,
        n: &Node<'_, 'a>,
        [codes, scales]: [Term<'a>; 2],
        zero_points: Option<Term<'a>>,
        g_idx: Option<Term<'a>>,
    ) -> Result<Term<'a>> {
        let dtype = self.dtype;
        let blocks = self.depth.div_ceil(self.block_size);
        let quantized = self.unpack_rows(n, codes, self.depth)?;
        let scales = self.per_block(n, scales, blocks)?;
        let zero_points = match zero_points {
            None => n.number(dtype, middle(dtype)),
            Some(packed) if packed.dtype() == DType::U8 => self.unpack_rows(n, packed, blocks)?,
            Some(floats) => self.per_block(n, floats, blocks)?,
        };
        if quantized.dtype() == dtype && zero_points.dtype() == dtype && g_idx.is_none() {
            let quantization = Quantization::blocked(1, self.block_size);
            return Ok(quantized.apply(Op::Dequantize(quantization), &[scales, zero_points]));
        }

        // Each column looks up the parameters of its block.
        let in_order = || quantized.size(1).range_from(0) / self.block_size as i64;
        let g_idx = g_idx.map(|g_idx| g_idx.slice(0, 0, self.depth as i64));
        let block_of_column = g_idx.unwrap_or_else(in_order);
        let by_column = |x: Term<'a>| {
            let x = x.cast(DType::F32).expand(list![scales.shape()]);
            x.gather(block_of_column, 1)
        };
        let steps = quantized.cast(DType::F32) - by_column(zero_points);
        Ok((steps * by_column(scales)).cast(scales.dtype()))
    }

    /// Numbers of any shape as `[rows, blocks]`.
    fn per_block<'a>(
        &self,
        n: &Node<'_, 'a>,
        numbers: Term<'a>,
        blocks: usize,
    ) -> Result<Term<'a>> {
        let shape = [self.rows, blocks];
        match numbers.stored() {
            Some(stored) if stored.dtype().bytes_for(&shape) == Some(stored.byte_length()) => {
                view(n, &stored, 0, stored.dtype(), &shape)
            }
            _ => Ok(numbers.reshape(list![self.rows as i64, blocks as i64])),
        }
    }

    /// The first `length` elements of each row. Rows are padded to whole blocks, and rows of zero
    /// points to whole bytes. Constant bytes are not read, and give codes; any others give `f32`.
    fn unpack_rows<'a>(
        &self,
        n: &Node<'_, 'a>,
        bytes: Term<'a>,
        length: usize,
    ) -> Result<Term<'a>> {
        let Self { rows, dtype, .. } = *self;
        ensure!(
            bytes.dtype() == DType::U8,
            "{} is not bytes",
            bytes.fact().ty()
        );
        let padded = match bytes.stored() {
            Some(bytes) => {
                let total = bytes.byte_length();
                ensure!(total.is_multiple_of(rows), "{bytes:?} is not {rows} rows");
                let columns = total / rows * 8 / dtype.bits();
                view(n, &bytes, 0, dtype, &[rows, columns])?
            }
            None => unpack(n, bytes.reshape(list![rows as i64, -1]), dtype),
        };
        if padded.fixed_size(1) == Some(length as i64) {
            return Ok(padded);
        }
        Ok(padded.slice(1, 0, length as i64))
    }
}
