//! Joins and splits tensors along their first axis. Their elements take whole bytes.

use std::ops::Range;

use tindra_ir::{DType, Map, Result, Tensor, Value};

/// Puts tensors of one type, which differ only in their first size, one after another.
pub(crate) fn join(parts: &[&Tensor]) -> Result<Tensor> {
    let mut shape = parts[0].shape().to_vec();
    shape[0] = parts.iter().map(|part| part.shape()[0]).sum();
    if parts[0].dtype() == DType::String {
        return Tensor::from_strings(
            &shape,
            parts.iter().flat_map(|part| part.strings()).flatten(),
        );
    }
    let mut joined = Tensor::zeros(parts[0].dtype(), &shape)?;
    let mut rest = joined.bytes_mut()?;
    for part in parts {
        let (place, after) = rest.split_at_mut(part.bytes().len());
        place.copy_from_slice(part.bytes());
        rest = after;
    }
    Ok(joined)
}

/// The tensor that holds a value's rows.
fn rows_of(value: &Value) -> Result<&Tensor> {
    match value {
        Value::Map(maps) => Ok(maps.values()),
        other => other.tensor(),
    }
}

/// Whether each of so many rows has an equal part of a value.
pub(crate) fn can_split(value: &Value, rows: usize) -> bool {
    let first = rows_of(value).ok().and_then(|x| x.shape().first());
    first.is_some_and(|size| size.is_multiple_of(rows))
}

/// Copies the part of `own` rows, out of `total`, into `place`. That keeps its memory if it can.
pub(crate) fn copy_part(
    value: &Value,
    total: usize,
    own: &Range<usize>,
    place: &mut Value,
) -> Result<()> {
    let whole = rows_of(value)?;
    if let Value::Map(maps) = value {
        copy_part(&whole.clone().into(), total, own, place)?;
        *place = Map::new(maps.keys().clone(), place.tensor()?.clone())?.into();
        return Ok(());
    }
    let mut shape = whole.shape().to_vec();
    shape[0] = shape[0] / total * own.len();
    if whole.dtype() == DType::String {
        let each = whole.len() / total;
        let strings = whole
            .strings()?
            .skip(own.start * each)
            .take(own.len() * each);
        *place = Tensor::from_strings(&shape, strings)?.into();
        return Ok(());
    }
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
