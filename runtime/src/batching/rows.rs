//! Joins and splits tensors along their first axis. Their elements take whole bytes.

use std::ops::Range;

use tindra_ir::{Result, Tensor, Value};

/// Puts tensors of one type, which differ only in their first size, one after another.
pub(crate) fn join(parts: &[&Tensor]) -> Result<Tensor> {
    let mut shape = parts[0].shape().to_vec();
    shape[0] = parts.iter().map(|part| part.shape()[0]).sum();
    let mut joined = Tensor::zeros(parts[0].dtype(), &shape)?;
    let mut rest = joined.bytes_mut()?;
    for part in parts {
        let (place, after) = rest.split_at_mut(part.bytes().len());
        place.copy_from_slice(part.bytes());
        rest = after;
    }
    Ok(joined)
}

/// Whether each of so many rows has an equal part of a value.
pub(crate) fn can_split(value: &Value, rows: usize) -> bool {
    let first = value.tensor().ok().and_then(|x| x.shape().first());
    first.is_some_and(|size| size.is_multiple_of(rows))
}

/// Copies the part of `own` rows, out of `total`, into `place`. That keeps its memory if it can.
pub(crate) fn copy_part(
    whole: &Tensor,
    total: usize,
    own: &Range<usize>,
    place: &mut Value,
) -> Result<()> {
    let mut shape = whole.shape().to_vec();
    shape[0] = shape[0] / total * own.len();
    let row_bytes = whole.bytes().len() / total;
    let bytes = &whole.bytes()[own.start * row_bytes..own.end * row_bytes];
    if let Value::Tensor(old) = place {
        old.recycle(whole.dtype(), &shape)?;
        old.bytes_mut()?.copy_from_slice(bytes);
    } else {
        *place = Tensor::from_bytes(whole.dtype(), &shape, bytes)?.into();
    }
    Ok(())
}
