//! Tensors of any element type, read and written as bits, as `f64` or as `i128`. All three hold
//! every value exactly, except for 64-bit integers as `f64`.

mod minifloat;

use half::{bf16, f16};
use minifloat::Minifloat;
use tindra_backend::Result;
use tindra_ir::{DType, Fact, Tensor};

use crate::context::{NodeContext, Scratch};
use crate::walk::Offsets;

/// An operand.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub tensor: &'a Tensor,
    pub dtype: DType,
    pub shape: &'a [usize],
    bytes: &'a [u8],
}

/// The bits of one element. Those narrower than a byte are packed from its lowest bit up.
#[inline]
fn load(dtype: DType, bytes: &[u8], index: usize) -> u64 {
    match dtype.bits() {
        64 => u64::from_le_bytes(bytes.as_chunks().0[index]),
        32 => u32::from_le_bytes(bytes.as_chunks().0[index]).into(),
        16 => u16::from_le_bytes(bytes.as_chunks().0[index]).into(),
        8 => bytes[index].into(),
        bits => u64::from(bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1),
    }
}

impl<'a> Input<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        Self {
            tensor,
            dtype: tensor.dtype(),
            shape: tensor.shape(),
            bytes: tensor.bytes(),
        }
    }

    pub fn len(&self) -> usize {
        self.tensor.len()
    }

    #[inline]
    pub fn bits(&self, index: usize) -> u64 {
        load(self.dtype, self.bytes, index)
    }

    /// An element of a tensor of integers or bools.
    pub fn int(&self, index: usize) -> i128 {
        let bits = self.bits(index);
        if self.dtype.is_signed_integer() {
            // Shifting up and back down extends the sign.
            let unused = 64 - self.dtype.bits();
            ((bits << unused) as i64 >> unused).into()
        } else {
            bits.into()
        }
    }

    #[inline]
    pub fn float(&self, index: usize) -> f64 {
        match self.dtype {
            DType::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
            _ => self.rare_float(index),
        }
    }

    /// An element of any type but `f32`. It is apart so that [`Self::float`] is small to inline.
    fn rare_float(&self, index: usize) -> f64 {
        let bits = self.bits(index);
        match self.dtype {
            DType::F64 => f64::from_bits(bits),
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::BF16 => bf16::from_bits(bits as u16).into(),
            DType::F8E8M0 => minifloat::decode_power(bits as u8),
            other => match Minifloat::of(other) {
                Some(format) => format.decode(bits as u8),
                None => self.int(index) as f64,
            },
        }
    }

    pub fn floats<'c>(&self, cx: &NodeContext<'c>) -> Result<Scratch<'c, f64>> {
        cx.scratch(self.len(), |index| self.float(index))
    }

    /// The elements, repeated as broadcasting to `shape` repeats them.
    pub fn broadcast_floats(self, shape: &[usize]) -> impl Iterator<Item = f64> + use<'a> {
        Offsets::broadcast(self.shape, shape).map(move |offset| self.float(offset))
    }

    /// The operand as a type rule sees it.
    pub fn fact(&self) -> Fact {
        self.tensor.clone().into()
    }
}

/// A result that is being written.
pub struct Output<'a> {
    pub cx: &'a NodeContext<'a>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    bytes: &'a mut [u8],
}

impl<'a> Output<'a> {
    pub fn new(cx: &'a NodeContext<'a>, tensor: &'a mut Tensor) -> Result<Self> {
        Ok(Self {
            cx,
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            bytes: tensor.bytes_mut()?,
        })
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// What has been written so far, to be read in place of an operand.
    pub fn written<'b>(&'b self, like: Input<'b>) -> Input<'b> {
        Input {
            bytes: self.bytes,
            dtype: self.dtype,
            ..like
        }
    }

    /// Stores the lowest bits.
    #[inline]
    pub fn set_bits(&mut self, index: usize, value: u64) {
        match self.dtype.bits() {
            64 => self.bytes.as_chunks_mut().0[index] = value.to_le_bytes(),
            32 => self.bytes.as_chunks_mut().0[index] = (value as u32).to_le_bytes(),
            16 => self.bytes.as_chunks_mut().0[index] = (value as u16).to_le_bytes(),
            8 => self.bytes[index] = value as u8,
            bits => {
                let byte = &mut self.bytes[index * bits / 8];
                let shift = index * bits % 8;
                let mask = (1u8 << bits) - 1;
                *byte = *byte & !(mask << shift) | (value as u8 & mask) << shift;
            }
        }
    }

    /// Stores an integer, which wraps or is rounded.
    pub fn set_int(&mut self, index: usize, value: i128) {
        match self.dtype {
            DType::Bool => self.set_bits(index, u64::from(value != 0)),
            DType::F32 => self.set_bits(index, (value as f32).to_bits().into()),
            dtype if dtype.is_float() => self.set_float(index, value as f64),
            _ => self.set_bits(index, value as u64),
        }
    }

    /// Stores a float as a saturating cast does.
    #[inline]
    pub fn set_float(&mut self, index: usize, value: f64) {
        match self.dtype {
            DType::F32 => self.bytes.as_chunks_mut().0[index] = (value as f32).to_le_bytes(),
            dtype => self.set_bits(index, encode(dtype, value, true)),
        }
    }

    /// Stores floats one after another, from `start` on.
    pub fn set_floats(&mut self, start: usize, values: &[f64]) -> Result<()> {
        for (k, &value) in values.iter().enumerate() {
            self.cx.tick(1)?;
            self.set_float(start + k, value);
        }
        Ok(())
    }

    /// Copies `count` elements of the same type, from `source[from..]` to `self[to..]`.
    pub fn copy(&mut self, to: usize, source: Input<'_>, from: usize, count: usize) -> Result<()> {
        const AT_ONCE: usize = 16 << 10;
        if self.dtype.bits() < 8 {
            for k in 0..count {
                self.cx.tick(1)?;
                self.set_bits(to + k, source.bits(from + k));
            }
            return Ok(());
        }
        let width = self.dtype.bits() / 8;
        let sources = source.bytes[from * width..][..count * width].chunks(AT_ONCE);
        let targets = self.bytes[to * width..][..count * width].chunks_mut(AT_ONCE);
        self.cx.tick(4)?;
        for (source, target) in sources.zip(targets) {
            self.cx.tick(source.len() / 16)?;
            target.copy_from_slice(source);
        }
        Ok(())
    }
}

/// The bits of the element nearest to `value`. Integers truncate and saturate; 8-bit floats
/// saturate if asked to.
pub fn encode(dtype: DType, value: f64, saturate: bool) -> u64 {
    match dtype {
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => value.to_bits(),
        DType::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::BF16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::F8E8M0 => minifloat::encode_power(value, saturate).into(),
        DType::Bool => u64::from(value != 0.0),
        other => match Minifloat::of(other) {
            Some(format) => format.encode(value, saturate).into(),
            None => {
                let (least, greatest) = integer_range(other);
                (value as i128).clamp(least, greatest) as u64
            }
        },
    }
}

/// Narrows to `f32` on the way to a 16-bit float, so that the second rounding is as right as a
/// single one: an inexact result gets an odd last bit, and so never looks like a tie. `half`'s own
/// `from_f64` drops the bits that decide near one.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let is_exact = f64::from(nearest) == value || value.is_nan();
    if is_exact || nearest.to_bits() & 1 == 1 {
        nearest
    } else if f64::from(nearest) < value {
        nearest.next_up()
    } else {
        nearest.next_down()
    }
}

/// The nearest value of a float type of 16 bits or more.
pub fn round_to(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F32 => (value as f32).into(),
        DType::F16 => f16::from_f32(round_to_odd(value)).into(),
        DType::BF16 => bf16::from_f32(round_to_odd(value)).into(),
        _ => value,
    }
}

/// The least and the greatest value of an integer type or bool.
pub fn integer_range(dtype: DType) -> (i128, i128) {
    match dtype {
        DType::Bool => (0, 1),
        _ if dtype.is_signed_integer() => {
            (-(1 << (dtype.bits() - 1)), (1 << (dtype.bits() - 1)) - 1)
        }
        _ => (0, (1 << dtype.bits()) - 1),
    }
}

#[test]
fn a_number_just_above_a_tie_rounds_up() {
    for (dtype, tie, above) in [
        (DType::F16, 89.15625f32, 89.1875),
        (DType::BF16, 89.25, 89.5),
    ] {
        assert_eq!(round_to(dtype, tie.next_up().into()), above);
        assert_eq!(
            encode(dtype, tie.next_up().into(), false),
            encode(dtype, above, false)
        );
    }
}

#[test]
fn a_double_is_rounded_only_once() {
    let tiny = 2f64.powi(-40);
    for (dtype, step) in [(DType::F16, 2f64.powi(-10)), (DType::BF16, 2f64.powi(-7))] {
        assert_eq!(round_to(dtype, 1.0 + 0.5 * step + tiny), 1.0 + step);
        assert_eq!(round_to(dtype, -1.0 - 1.5 * step + tiny), -1.0 - step);
        assert_eq!(round_to(dtype, 1e300), f64::INFINITY);
        assert_eq!(round_to(dtype, 1e-300), 0.0);
    }
}
