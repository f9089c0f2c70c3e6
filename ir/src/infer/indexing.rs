use super::{
    expect_indices, expect_number, expect_shape, like, of_rank, ranked, same_dtype, unify,
};
use crate::error::{Result, ensure, invalid};
use crate::fact::MOST_TRACKED_ELEMENTS;
use crate::op::{BinaryOp, resolve_axis, resolve_slices};
use crate::{DType, Dim, Fact, TensorType};

pub fn range(operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_number(same_dtype(operands)?)?;
    for operand in operands {
        let count = operand
            .shape()
            .and_then(|shape| shape.iter().product::<Dim>().fixed());
        ensure!(
            count.is_none_or(|count| count == 1),
            "start, limit and step must be scalars, not {}",
            operand.ty()
        );
    }
    ensure!(operands[2].scalar() != Some(0.0), "the step is 0");
    let [start, limit, step] = [0, 1, 2].map(|k| {
        operands[k]
            .elements()
            .map_or(Dim::UNKNOWN, |list| list[0].clone())
    });
    let count = match [0, 1, 2].map(|k| operands[k].scalar()) {
        [Some(start), Some(limit), Some(step)] if !matches!(dtype, DType::I64 | DType::I32) => {
            // The quotient is rounded as the element type rounds it, or 0.3 / 0.1 would count one
            // too many.
            let steps = match dtype {
                DType::F32 => f64::from((limit as f32 - start as f32) / step as f32),
                _ => (limit - start) / step,
            };
            ensure!(
                steps.is_finite(),
                "the range from {start} to {limit} by {step} has no end"
            );
            Dim::from(steps.ceil().max(0.0) as i64)
        }
        _ => ((&start - limit).div_floor(&step) * -1).greater(&0.into()),
    };
    let elements = count.size().filter(|&count| count <= MOST_TRACKED_ELEMENTS);
    let elements = elements.map(|count| (0..count).map(|i| &step * i + &start).collect());
    Ok(Fact::with_elements(
        TensorType::new(dtype, [count]),
        elements,
    ))
}

pub fn slice(x: &Fact, bounds: &[&Fact]) -> Result<Fact> {
    let Some(slices) = x
        .shape()
        .map(|shape| resolve_slices(shape, bounds))
        .transpose()?
        .flatten()
    else {
        return Ok(of_rank(x.dtype(), x.rank()));
    };
    let elements = x.elements().and_then(|elements| {
        let [slice] = slices.as_slice() else {
            return None;
        };
        let (start, step) = (slice.start.fixed()?, slice.step?);
        (0..slice.count.fixed()?)
            .map(|i| elements.get((start + i * step) as usize).cloned())
            .collect()
    });
    Ok(Fact::with_elements(
        TensorType::new(x.dtype(), slices.into_iter().map(|slice| slice.count)),
        elements,
    ))
}

pub fn concat(operands: &[&Fact], axis: i64) -> Result<Fact> {
    let dtype = same_dtype(operands)?;
    let Some(first) = operands.iter().find_map(|x| x.shape()) else {
        return Ok(of_rank(dtype, None));
    };
    let axis = resolve_axis(axis, first.len())?;
    let mut shape = first.to_vec();
    shape[axis] = 0.into();
    for operand in operands {
        let Some(own) = operand.shape() else {
            shape[axis] = Dim::UNKNOWN;
            continue;
        };
        ensure!(
            own.len() == first.len(),
            "cannot join {first:?} and {own:?}, whose ranks differ"
        );
        for (k, (size, own)) in shape.iter_mut().zip(own).enumerate() {
            *size = if k == axis {
                &*size + own
            } else {
                unify("the axes that are not joined", size, own)?
            };
        }
    }
    // An operand whose elements are unknown still has a length, and the others' elements stay
    // useful.
    let elements = |x: &&Fact| {
        x.elements()
            .or_else(|| Some(vec![Dim::UNKNOWN; x.shape()?[0].size()?]))
    };
    let is_short_vector = shape.len() == 1
        && shape[0]
            .size()
            .is_some_and(|length| length <= MOST_TRACKED_ELEMENTS);
    let lists = is_short_vector
        .then(|| operands.iter().map(elements).collect::<Option<Vec<_>>>())
        .flatten();
    Ok(Fact::with_elements(
        TensorType::new(dtype, shape),
        lists.map(|lists| lists.concat()),
    ))
}

pub fn gather(x: &Fact, indices: &Fact, axis: i64) -> Result<Fact> {
    expect_indices("indices", indices)?;
    let (Some(own), Some(listed)) = (x.shape(), indices.shape()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let axis = resolve_axis(axis, own.len())?;
    let elements = x
        .elements()
        .filter(|_| own.len() == 1)
        .and_then(|elements| {
            let pick =
                |&index: &i64| Some(elements[resolve_axis(index, elements.len()).ok()?].clone());
            indices
                .elements()?
                .iter()
                .map(|index| pick(&index.fixed()?))
                .collect()
        });
    Ok(Fact::with_elements(
        TensorType::new(x.dtype(), [&own[..axis], listed, &own[axis + 1..]].concat()),
        elements,
    ))
}

pub fn gather_nd(x: &Fact, indices: &Fact, batch_dims: usize) -> Result<Fact> {
    expect_indices("indices", indices)?;
    let (Some(own), Some(listed)) = (x.shape(), indices.shape()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let misfit =
        || invalid!("indices {listed:?} with {batch_dims} batch axes do not suit data {own:?}");
    let (depth, outer) = listed
        .split_last()
        .filter(|(_, outer)| batch_dims <= outer.len())
        .ok_or_else(misfit)?;
    let Some(depth) = depth.size() else {
        return Ok(of_rank(x.dtype(), None));
    };
    let inner = own
        .get(batch_dims.saturating_add(depth)..)
        .ok_or_else(misfit)?;
    own.iter()
        .zip(outer)
        .take(batch_dims)
        .try_for_each(|(a, b)| unify("batch axes", a, b).map(drop))?;
    Ok(TensorType::new(x.dtype(), [outer, inner].concat()).into())
}

pub fn gather_elements(x: &Fact, indices: &Fact, axis: i64) -> Result<Fact> {
    expect_indices("indices", indices)?;
    let Some(rank) = x.rank().or(indices.rank()) else {
        return Ok(of_rank(x.dtype(), None));
    };
    let (own, listed, axis) = (
        ranked("the data", x, rank)?,
        ranked("the indices", indices, rank)?,
        resolve_axis(axis, rank)?,
    );
    let fits = (0..rank).all(|k| k == axis || !own[k].is_below(&listed[k]));
    ensure!(
        fits,
        "indices of shape {listed:?} exceed data of shape {own:?}"
    );
    Ok(TensorType::new(x.dtype(), listed).into())
}

/// `gathered` is what the matching gather would give, which is what the updates must be like.
pub fn scatter(operands: &[&Fact], combine: Option<BinaryOp>, gathered: Fact) -> Result<Fact> {
    let dtype = same_dtype(&[operands[0], operands[2]])?;
    let is_known = |op| {
        matches!(
            op,
            BinaryOp::Add
                | BinaryOp::Sub
                | BinaryOp::Mul
                | BinaryOp::Div
                | BinaryOp::Min
                | BinaryOp::Max
        )
    };
    ensure!(
        combine.is_none_or(|op| is_known(op) && dtype.bits() >= 8),
        "cannot combine {dtype} by {combine:?}"
    );
    gathered
        .shape()
        .map(|shape| expect_shape("the updates", operands[2], shape))
        .transpose()?;
    Ok(like(operands[0]))
}
