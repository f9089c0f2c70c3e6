//! Slices, broadcasts and ranges whose bounds are computed from data.

use smallvec::SmallVec;
use tindra_backend::Result;
use tindra_ir::op::resolve_slices;
use tindra_ir::{Bindings, Fact, Tensor};

use super::DirectCall;
use crate::kernels::convert::{write_doubles, write_integers};
use crate::kernels::copy::Copy;
use crate::kernels::{Call, Extent, Kernel, MAX_RANK, Operands};

type Axes = SmallVec<[usize; MAX_RANK]>;

fn allocate(direct: &DirectCall<'_>, result: &Fact) -> Result<Tensor> {
    let too_large = || tindra_ir::Error::TooLarge(format!("a result {} is too large", result.ty()));
    let shape = result.ty().tensor()?.fixed_shape().ok_or_else(too_large)?;
    direct.cx.zeros(result.dtype(), &shape)
}

fn row_major_strides(shape: &[usize]) -> Axes {
    let mut strides = Axes::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

/// Fills `y` with the elements of `x` that lie at these strides from `offset` on.
fn copy_view(
    call: &Call<'_>,
    x: &Tensor,
    offset: usize,
    strides: &[usize],
    y: &mut Tensor,
) -> Result<()> {
    let shape = Axes::from_slice(y.shape());
    let reach: usize = shape
        .iter()
        .zip(strides)
        .map(|(size, stride)| (size - 1) * stride)
        .sum();
    assert!(offset + reach < x.len() && shape.len() <= MAX_RANK && x.dtype() == y.dtype());

    let numbers = [
        &[offset],
        &shape[..],
        strides,
        &[0],
        &shape,
        &row_major_strides(&shape),
    ]
    .concat();
    let extent = |buffer: u32| Extent {
        buffer,
        first_number: buffer * numbers.len() as u32 / 2,
        rank: shape.len() as u16,
        element_bytes: (x.dtype().bits() / 8) as u16,
    };
    let operands = Operands {
        extents: &[extent(0), extent(1)],
        numbers: &numbers,
        buffers: &[x.bytes().as_ptr().cast_mut(), y.bytes_mut()?.as_mut_ptr()],
    };
    // SAFETY: the source was just checked to lie within `x`, and the target is all of `y`.
    unsafe { Copy.run(&Call { operands, ..*call }) }
}

/// `facts` are those of all operands. The steps must be positive.
pub fn slice(
    direct: &DirectCall<'_>,
    x: &Tensor,
    facts: &[&Fact],
    result: &Fact,
) -> Result<Tensor> {
    if result.shape() == facts[0].shape() {
        return Ok(x.clone());
    }
    let mut y = allocate(direct, result)?;
    if y.is_empty() {
        return Ok(y);
    }
    let slices = resolve_slices(facts[0].shape().unwrap_or_default(), &facts[1..])?;
    let mut offset = 0;
    let mut strides = row_major_strides(x.shape());
    for (slice, stride) in slices.iter().flatten().zip(&mut strides) {
        offset += Bindings::new().size(&slice.start)? * *stride;
        // A step that is never taken may be so large that the product overflows.
        *stride *= match slice.step {
            Some(step) if !slice.count.is(1) => step as usize,
            _ => 0,
        };
    }
    copy_view(&direct.call, x, offset, &strides, &mut y)?;
    Ok(y)
}

pub fn expand(direct: &DirectCall<'_>, x: &Tensor, result: &Fact) -> Result<Tensor> {
    let mut y = allocate(direct, result)?;
    if !y.is_empty() {
        let mut strides = Axes::from_elem(0, y.shape().len() - x.shape().len());
        for (stride, &size) in row_major_strides(x.shape()).into_iter().zip(x.shape()) {
            strides.push(if size == 1 { 0 } else { stride });
        }
        copy_view(&direct.call, x, 0, &strides, &mut y)?;
    }
    Ok(y)
}

pub fn range(
    direct: &DirectCall<'_>,
    start: &Tensor,
    step: &Tensor,
    result: &Fact,
) -> Result<Tensor> {
    let mut y = allocate(direct, result)?;
    let dtype = y.dtype();
    let count = y.len();
    let to = y.bytes_mut()?.as_mut_ptr();
    let floats = [start.to_floats()?[0], step.to_floats()?[0]];
    // Only an `i64` may be too large for a float to hold.
    let integers = match (start.as_slice::<i64>(), step.as_slice::<i64>()) {
        (Ok(start), Ok(step)) => [start[0], step[0]],
        _ => floats.map(|number| number as i64),
    };
    // SAFETY: `y` has `count` elements of `dtype`, and each piece writes its own.
    unsafe {
        direct.call.for_ranges(count, 8, |part, _| {
            for index in part {
                let to = to.add(index * (dtype.bits() / 8));
                if dtype.is_float() {
                    write_doubles(dtype, &(floats[0] + index as f64 * floats[1]), to, 1, 1);
                } else {
                    let element = integers[0].wrapping_add(integers[1].wrapping_mul(index as i64));
                    write_integers(dtype, &element, to, 1, 1);
                }
            }
        })?;
    }
    Ok(y)
}
