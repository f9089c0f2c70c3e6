use super::{
    broadcast, expect_broadcasts_to, expect_float, expect_number, like, list_length, of_rank,
    ranked, same_dtype, tensor_type, unify,
};
use crate::error::{Result, ensure, invalid};
use crate::op::{
    Conv, ConvTranspose, MatMul, Pool, PoolOp, Reduce, ReduceOp, Window, resolve_axis,
};
use crate::{DType, Dim, Fact, TensorType};

pub fn reduce(reduce: &Reduce, x: &Fact, axes: Option<&Fact>) -> Result<Fact> {
    let dtype = x.dtype();
    if !(dtype == DType::Bool && matches!(reduce.op, ReduceOp::Min | ReduceOp::Max)) {
        expect_number(dtype)?;
    }
    let listed = axes
        .map(|axes| list_length("axes", axes))
        .transpose()?
        .flatten();
    let Some(own) = x.shape() else {
        return Ok(of_rank(
            dtype,
            (axes.is_none() && !reduce.keep_dims).then_some(0),
        ));
    };
    let axes = match axes.map(Fact::ints) {
        Some(None) if reduce.keep_dims => return Ok(of_rank(dtype, Some(own.len()))),
        Some(None) => {
            return Ok(of_rank(
                dtype,
                listed.and_then(|count| own.len().checked_sub(count)),
            ));
        }
        known => reduce.axes(known.flatten().as_deref(), own.len())?,
    };
    let shape = own
        .iter()
        .enumerate()
        .filter_map(|(axis, size)| match axes.contains(&axis) {
            true => reduce.keep_dims.then(|| Dim::from(1)),
            false => Some(size.clone()),
        });
    let elements =
        x.elements()
            .filter(|_| axes.len() == own.len())
            .and_then(|elements| match reduce.op {
                ReduceOp::Sum => Some(vec![elements.into_iter().sum()]),
                ReduceOp::Product => Some(vec![elements.into_iter().product()]),
                _ => None,
            });
    Ok(Fact::with_elements(TensorType::new(dtype, shape), elements))
}

fn product_shape(a: &Fact, b: &Fact, transpose_b: bool) -> Result<Option<Vec<Dim>>> {
    let (Some(left), Some(right)) = (a.shape(), b.shape()) else {
        return Ok(None);
    };
    let refuse = || {
        invalid!(
            "cannot multiply {left:?} by {}{right:?}",
            if transpose_b { "transposed " } else { "" }
        )
    };
    let (a_batch, rows, a_depth) = match left {
        [] => return Err(refuse()),
        [depth] => (&[][..], None, depth),
        [batch @ .., rows, depth] => (batch, Some(rows), depth),
    };
    let (b_batch, b_depth, columns) = match right {
        [batch @ .., columns, depth] if transpose_b => (batch, depth, Some(columns)),
        [batch @ .., depth, columns] => (batch, depth, Some(columns)),
        [depth] if !transpose_b => (&[][..], depth, None),
        _ => return Err(refuse()),
    };
    unify("depths", a_depth, b_depth).map_err(|_| refuse())?;
    let mut shape = broadcast(a_batch, b_batch).map_err(|_| refuse())?;
    shape.extend(rows.into_iter().chain(columns).cloned());
    Ok(Some(shape))
}

pub fn matmul(matmul: &MatMul, a: &Fact, b: &Fact) -> Result<Fact> {
    Ok(tensor_type(
        expect_number(same_dtype(&[a, b])?)?,
        product_shape(a, b, matmul.transpose_b)?,
    )
    .into())
}

pub fn matmul_integer(operands: &[&Fact]) -> Result<Fact> {
    for side in 0..2 {
        let (matrix, zero) = (operands[side], operands[side + 2]);
        let dtype = same_dtype(&[matrix, zero])?;
        ensure!(
            matches!(dtype, DType::I8 | DType::U8),
            "needs i8 or u8 operands, but got {dtype}"
        );
        if let Some(shape) = matrix.shape() {
            let is_per_row = side == 0 && zero.rank() == Some(1) && shape.len() >= 2;
            expect_broadcasts_to(
                "a zero point",
                zero,
                &shape[..shape.len() - usize::from(is_per_row)],
            )?;
        }
    }
    Ok(tensor_type(DType::I32, product_shape(operands[0], operands[1], false)?).into())
}

pub fn dynamic_quantize(x: &Fact) -> Result<Vec<Fact>> {
    ensure!(x.dtype() == DType::F32, "needs f32, but got {}", x.dtype());
    let types = [
        tensor_type(DType::U8, x.shape()),
        TensorType::scalar(DType::F32),
        TensorType::scalar(DType::U8),
    ];
    Ok(types.map(Fact::from).into())
}

fn image_and_weights(window: &Window, operands: &[&Fact]) -> Result<Option<(Vec<Dim>, Vec<Dim>)>> {
    let Some(rank) = operands[1].rank().or(operands[0].rank()) else {
        return Ok(None);
    };
    ensure!(
        rank >= 3,
        "needs a batch, channels and a spatial axis, but the rank is {rank}"
    );
    let (image, weights) = (
        ranked("the image", operands[0], rank)?,
        ranked("the weights", operands[1], rank)?,
    );
    window.check(rank - 2)?;
    Ok(Some((image, weights)))
}

pub fn conv(conv: &Conv, operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_number(same_dtype(operands)?)?;
    let Some((image, weights)) = image_and_weights(&conv.window, operands)? else {
        return Ok(of_rank(dtype, None));
    };
    let divides = conv.groups > 0
        && weights[0]
            .size()
            .is_none_or(|filters| filters % conv.groups == 0);
    ensure!(
        divides,
        "{} filters cannot form {} groups",
        weights[0],
        conv.groups
    );
    unify(
        "the channels of the image and of the weights",
        &image[1],
        &(&weights[1] * conv.groups),
    )?;
    if let Some(bias) = operands.get(2) {
        unify(
            "the numbers of filters and biases",
            &weights[0],
            &ranked("the bias", bias, 1)?[0],
        )?;
    }
    let mut shape = vec![image[0].clone(), weights[0].clone()];
    for axis in 2..image.len() {
        shape.push(conv.window.count(axis - 2, &image[axis], &weights[axis])?);
    }
    Ok(TensorType::new(dtype, shape).into())
}

pub fn conv_transpose(conv: &ConvTranspose, operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_float(same_dtype(operands)?)?;
    let Some((image, weights)) = image_and_weights(&conv.window, operands)? else {
        return Ok(of_rank(dtype, None));
    };
    for list in [&conv.output_padding, &conv.output_shape] {
        ensure!(
            list.is_empty() || list.len() == image.len() - 2,
            "{list:?} does not suit an image of shape {image:?}"
        );
    }
    let channels = unify(
        "the channels of the image and of the weights",
        &image[1],
        &weights[0],
    )?;
    let divides = conv.groups > 0
        && channels
            .size()
            .is_none_or(|channels| channels % conv.groups == 0);
    ensure!(
        divides,
        "{channels} channels cannot form {} groups",
        conv.groups
    );
    let mut shape = vec![image[0].clone(), &weights[1] * conv.groups];
    operands
        .get(2)
        .map(|bias| super::expect_shape("the bias", bias, &shape[1..]))
        .transpose()?;
    for axis in 2..image.len() {
        shape.push(conv.sizes(axis - 2, &image[axis], &weights[axis])?.1);
    }
    Ok(TensorType::new(dtype, shape).into())
}

pub fn arg_max_pool(attributes: &Pool, x: &Fact) -> Result<Fact> {
    ensure!(attributes.op == PoolOp::Max, "only a maximum has an index");
    Ok(tensor_type(DType::I64, pool(attributes, x)?.shape()).into())
}

pub fn pool(pool: &Pool, x: &Fact) -> Result<Fact> {
    let dtype = if pool.op == PoolOp::Max {
        expect_number(x.dtype())
    } else {
        expect_float(x.dtype())
    }?;
    ensure!(!pool.kernel.is_empty(), "the kernel has no axes");
    let mut shape = ranked("the image", x, pool.kernel.len() + 2)?;
    pool.window.check(pool.kernel.len())?;
    for (axis, (size, &taps)) in shape[2..].iter_mut().zip(&pool.kernel).enumerate() {
        *size = pool.window.count(axis, size, &taps.into())?;
    }
    Ok(TensorType::new(dtype, shape).into())
}

/// Softmax and the norms, whose further operands broadcast to the first.
pub fn normalize(axis: i64, operands: &[&Fact]) -> Result<Fact> {
    expect_float(same_dtype(operands)?)?;
    if let Some(shape) = operands[0].shape() {
        resolve_axis(axis, shape.len())?;
        operands[1..]
            .iter()
            .try_for_each(|operand| expect_broadcasts_to("a scale or bias", operand, shape))?;
    }
    Ok(like(operands[0]))
}

pub fn attention(operands: &[&Fact]) -> Result<Fact> {
    let dtype = expect_float(same_dtype(operands)?)?;
    let query = ranked("the query", operands[0], 4)?;
    let (key, value) = (
        ranked("the key", operands[1], 4)?,
        ranked("the value", operands[2], 4)?,
    );
    let batch = unify(
        "batch sizes",
        &query[0],
        &unify("batch sizes", &key[0], &value[0])?,
    )?;
    let key_heads = unify("the heads of key and value", &key[1], &value[1])?;
    if let (Some(heads), Some(key_heads)) = (query[1].size(), key_heads.size()) {
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} heads cannot share {key_heads} key heads"
        );
    }
    let keys = unify("the numbers of keys and values", &key[2], &value[2])?;
    unify("the depths of query and key", &query[3], &key[3])?;
    if let Some(mask) = operands.get(3) {
        expect_broadcasts_to(
            "a mask",
            mask,
            &[batch.clone(), query[1].clone(), query[2].clone(), keys],
        )?;
    }
    Ok(TensorType::new(dtype, [&batch, &query[1], &query[2], &value[3]]).into())
}
