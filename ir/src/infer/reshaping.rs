use super::{
    broadcast, expect_shape, expect_single, list_length, of_rank, ranked, same_dtype, tensor_type,
};
use crate::error::{Result, ensure, invalid};
use crate::fact::MOST_TRACKED_ELEMENTS;
use crate::op::{Dims, PadMode, resolve_axes, resolve_axis, resolve_pads};
use crate::{DType, Dim, Fact, TensorType};

pub fn dims(dims: &Dims) -> Result<Fact> {
    let elements = dims.elements();
    ensure!(
        elements.iter().all(Dim::follows_from_inputs),
        "{elements:?} does not follow from the graph's inputs"
    );
    Ok(Fact::with_elements(
        TensorType::new(DType::I64, dims.shape()),
        Some(elements.to_vec()),
    ))
}

pub fn shape(x: &Fact) -> Fact {
    let length = x.rank().map_or(Dim::UNKNOWN, Dim::from);
    Fact::with_elements(
        TensorType::new(DType::I64, [length]),
        x.shape().map(<[Dim]>::to_vec),
    )
}

fn same_elements(x: &Fact, shape: Vec<Dim>) -> Fact {
    Fact::with_elements(TensorType::new(x.dtype(), shape), x.elements())
}

pub fn reshape(x: &Fact, target: &Fact, zero_copies: bool) -> Result<Fact> {
    let rank = list_length("the shape", target)?;
    let Some(written) = target.elements() else {
        return Ok(of_rank(x.dtype(), rank));
    };
    let refuse = || invalid!("cannot reshape {} to {written:?}", x.ty());
    let mut shape = written.clone();
    for (axis, size) in shape
        .iter_mut()
        .enumerate()
        .filter(|(_, size)| zero_copies && size.is(0))
    {
        *size = x
            .shape()
            .map_or(Some(&Dim::UNKNOWN), |own| own.get(axis))
            .ok_or_else(refuse)?
            .clone();
    }
    let count = x.shape().map_or(Dim::UNKNOWN, |own| own.iter().product());
    if let Some(free) = shape.iter().position(|size| size.is(-1)) {
        shape[free] = 1.into();
        let others: Dim = shape.iter().product();
        if others.is(0) {
            return Err(refuse());
        }
        shape[free] = count.div_floor(&others);
    }
    let is_negative = |size: &Dim| size.fixed().is_some_and(i64::is_negative);
    let new_count: Dim = shape.iter().product();
    let overflows = new_count.is_unknown() && shape.iter().all(|size| size.fixed().is_some());
    if shape.iter().any(is_negative)
        || overflows
        || count
            .fixed()
            .zip(new_count.fixed())
            .is_some_and(|(a, b)| a != b)
    {
        return Err(refuse());
    }
    Ok(same_elements(x, shape))
}

pub fn flatten(x: &Fact, axis: i64) -> Result<Fact> {
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), Some(2)));
    };
    let split = if axis == shape.len() as i64 {
        shape.len()
    } else {
        resolve_axis(axis, shape.len())?
    };
    Ok(same_elements(
        x,
        vec![
            shape[..split].iter().product(),
            shape[split..].iter().product(),
        ],
    ))
}

pub fn squeeze(x: &Fact, axes: Option<&Fact>) -> Result<Fact> {
    let removed = axes
        .map(|axes| list_length("axes", axes))
        .transpose()?
        .flatten();
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), None));
    };
    let positions = match axes.map(Fact::ints) {
        Some(Some(axes)) => resolve_axes(&axes, shape.len())?,
        Some(None) => {
            return Ok(of_rank(
                x.dtype(),
                removed.and_then(|count| shape.len().checked_sub(count)),
            ));
        }
        None if shape.iter().any(|size| size.fixed().is_none()) => {
            return Ok(of_rank(x.dtype(), None));
        }
        None => (0..shape.len()).filter(|&axis| shape[axis].is(1)).collect(),
    };
    for &axis in &positions {
        ensure!(
            shape[axis].fixed().is_none_or(|size| size == 1),
            "cannot squeeze axis {axis} of {shape:?}"
        );
    }
    Ok(same_elements(
        x,
        (0..shape.len())
            .filter(|axis| !positions.contains(axis))
            .map(|k| shape[k].clone())
            .collect(),
    ))
}

pub fn unsqueeze(x: &Fact, axes: &Fact) -> Result<Fact> {
    let rank = list_length("axes", axes)?
        .zip(x.rank())
        .map(|(added, own)| added.saturating_add(own));
    let (Some(own), Some(axes), Some(rank @ ..=MOST_TRACKED_ELEMENTS)) =
        (x.shape(), axes.ints(), rank)
    else {
        return Ok(of_rank(x.dtype(), rank));
    };
    let mut positions = resolve_axes(&axes, rank)?;
    positions.sort_unstable();
    let mut shape = own.to_vec();
    positions
        .into_iter()
        .for_each(|axis| shape.insert(axis, 1.into()));
    Ok(same_elements(x, shape))
}

pub fn transpose(x: &Fact, permutation: &[usize]) -> Result<Fact> {
    if permutation.is_empty() {
        return Ok(tensor_type(x.dtype(), x.shape().map(|shape| shape.iter().rev())).into());
    }
    let rank = x.rank().unwrap_or(permutation.len());
    let mut sorted = permutation.to_vec();
    sorted.sort_unstable();
    ensure!(
        sorted.into_iter().eq(0..rank),
        "{permutation:?} is not a permutation of {rank} axes"
    );
    let size = |&axis: &usize| x.shape().map_or(Dim::UNKNOWN, |shape| shape[axis].clone());
    Ok(TensorType::new(x.dtype(), permutation.iter().map(size)).into())
}

pub fn expand(x: &Fact, target: &Fact) -> Result<Fact> {
    let (Some(own), Some(rank)) = (x.shape(), list_length("the shape", target)?) else {
        return Ok(of_rank(x.dtype(), None));
    };
    if rank > MOST_TRACKED_ELEMENTS {
        return Ok(of_rank(x.dtype(), Some(rank)));
    }
    let target = target
        .elements()
        .unwrap_or_else(|| vec![Dim::UNKNOWN; rank]);
    ensure!(
        !target.iter().any(|size| size.is_below(&0.into())),
        "cannot expand to {target:?}"
    );
    let shape = broadcast(own, &target)?;
    let count = shape
        .iter()
        .product::<Dim>()
        .size()
        .filter(|&count| count <= MOST_TRACKED_ELEMENTS);
    let elements = x
        .elements()
        .zip(count)
        .map(|(own, count)| match own.as_slice() {
            [single] => vec![single.clone(); count],
            _ => own,
        });
    Ok(Fact::with_elements(
        TensorType::new(x.dtype(), shape),
        elements,
    ))
}

pub fn pad(mode: PadMode, operands: &[&Fact]) -> Result<Fact> {
    let (x, axes) = (operands[0], operands.get(3).copied());
    let dtype = same_dtype(&[x, operands[2]])?;
    expect_single("the value", operands[2])?;
    axes.map(|axes| list_length("axes", axes)).transpose()?;
    let listed = list_length("pads", operands[1])?
        .filter(|&count| axes.is_none() && count <= MOST_TRACKED_ELEMENTS);
    let Some(rank) = x.rank().or(listed.map(|count| count / 2)) else {
        return Ok(of_rank(dtype, None));
    };
    let Some(pads) = resolve_pads(rank, operands[1], axes)? else {
        return Ok(of_rank(dtype, Some(rank)));
    };
    let (mut shape, zero) = (ranked("the input", x, rank)?, Dim::from(0));
    for (size, (before, after)) in shape.iter_mut().zip(pads) {
        let (kept, padded) = (
            &*size + before.lesser(&zero) + after.lesser(&zero),
            &*size + &before + &after,
        );
        let lacks_source =
            mode != PadMode::Constant && kept.is_at_most(&zero) && zero.is_below(&padded);
        ensure!(
            !padded.is_below(&zero) && !lacks_source,
            "cannot pad an axis of size {size} by {before} and {after}"
        );
        *size = padded;
    }
    Ok(TensorType::new(dtype, shape).into())
}

pub fn tile(x: &Fact, repeats: &Fact) -> Result<Fact> {
    let listed = list_length("the repeats", repeats)?;
    let Some(shape) = x.shape() else {
        return Ok(of_rank(x.dtype(), listed));
    };
    expect_shape("the repeats", repeats, &[shape.len().into()])?;
    let repeats = repeats
        .elements()
        .unwrap_or_else(|| vec![Dim::UNKNOWN; shape.len()]);
    ensure!(
        !repeats.iter().any(|count| count.is_below(&0.into())),
        "repeats {repeats:?} must not be negative"
    );
    Ok(TensorType::new(
        x.dtype(),
        shape.iter().zip(repeats).map(|(size, count)| size * count),
    )
    .into())
}
