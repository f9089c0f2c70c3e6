//! The operators on caches. Each copies the streams that it changes.

use std::sync::Arc;

use tindra_backend::{Error, Result};
use tindra_ir::op::{CacheOp, CachedAttention};
use tindra_ir::{DType, Fact, Tensor, Value};

use crate::context::NodeContext;
use crate::dispatch::unknown;
use crate::element::{Input, Output};
use crate::kernels::fixed_shape;
use crate::kernels::normalization::softmax_in_place;

/// One row of a plan: the tensor that a stream continues, unless it starts afresh, and how many
/// positions it keeps.
pub type Kept<'a> = (Option<&'a Tensor>, usize);

/// Looks up the rows of a plan, which has passed the type rule, in a cache.
pub fn planned<'a>(cache: &'a Value, plan: &Value) -> Result<Vec<Kept<'a>>> {
    let streams = cache.sequence()?;
    let look_up = |row: &[i64]| {
        let (source, length) = (row[0], row[1]);
        if length == 0 {
            return Ok((None, 0));
        }
        let stream = usize::try_from(source).ok().and_then(|at| streams.get(at));
        match (stream, usize::try_from(length)) {
            (Some(stream), Ok(length)) => Ok((Some(stream), length)),
            _ => Err(Error::invalid(format!(
                "the plan keeps {length} positions of stream {source}, in a cache of {} streams",
                streams.len()
            ))),
        }
    };
    plan.tensor()?
        .as_slice::<i64>()?
        .chunks(2)
        .map(look_up)
        .collect()
}

/// As `planned` for attention's keys or values, to which `new` will be appended.
pub fn planned_rows<'a>(
    cache: &'a Value,
    plan: &Value,
    new: &Tensor,
    dtype: DType,
) -> Result<Vec<Kept<'a>>> {
    let streams = planned(cache, plan)?;
    let row = &new.shape()[2..];
    for &(stream, length) in &streams {
        let Some(stream) = stream else { continue };
        let fits = matches!(stream.shape(), [held, own @ ..] if *held >= length && own == row);
        ensure!(
            fits && stream.dtype() == dtype,
            "a stream of type {}{:?} has no {length} rows of {dtype}{row:?}",
            stream.dtype(),
            stream.shape()
        );
    }
    Ok(streams)
}

/// Fails unless a mask has a column for each position of a stream.
pub fn check_mask(mask: &Tensor, length: usize) -> Result<()> {
    let columns = mask.shape()[3];
    ensure!(
        columns >= length,
        "the mask has {columns} columns, but a stream has {length} positions"
    );
    Ok(())
}

pub fn run(
    cx: &NodeContext<'_>,
    op: CacheOp,
    operands: &[Value],
    results: &[Fact],
) -> Result<Vec<Value>> {
    match op {
        CacheOp::Attend(attention) => attend(cx, &attention, operands, results),
        CacheOp::Read => Ok(vec![read(cx, operands, &results[0])?.into()]),
        CacheOp::Write => Ok(vec![write(cx, operands)?]),
        _ => Err(unknown("such operator on caches")),
    }
}

fn read(cx: &NodeContext<'_>, operands: &[Value], result: &Fact) -> Result<Tensor> {
    let shape = fixed_shape(result)?;
    let streams = planned(&operands[0], &operands[1])?;
    let streams = &streams[..shape[0]];
    for stream in streams.iter().filter_map(|&(stream, _)| stream) {
        ensure!(
            stream.shape() == &shape[1..] && stream.dtype() == result.dtype(),
            "a stream of shape {:?} is no row of {}",
            stream.shape(),
            result.ty()
        );
    }
    if let [(Some(only), _)] = streams {
        return Ok((*only).clone().reshape(&shape)?);
    }
    let mut batch = cx.zeros(result.dtype(), &shape)?;
    let mut output = Output::new(cx, &mut batch)?;
    for (row, &(stream, _)) in streams.iter().enumerate() {
        if let Some(stream) = stream {
            output.copy(row * stream.len(), Input::new(stream), 0, stream.len())?;
        }
    }
    Ok(batch)
}

fn write(cx: &NodeContext<'_>, operands: &[Value]) -> Result<Value> {
    let batch = operands[2].tensor()?;
    let (&rows, shape) = batch.shape().split_first().expect("the type rule says so");
    let mut streams = Vec::new();
    for (row, (old, _)) in planned(&operands[0], &operands[1])?.into_iter().enumerate() {
        cx.tick(16)?;
        streams.push(match old {
            _ if row == 0 && rows == 1 => batch.clone().reshape(shape)?,
            _ if row < rows => {
                let mut stream = cx.zeros(batch.dtype(), shape)?;
                let count = stream.len();
                Output::new(cx, &mut stream)?.copy(0, Input::new(batch), row * count, count)?;
                stream
            }
            Some(old) => old.clone(),
            None => Tensor::zeros(batch.dtype(), &[0])?,
        });
    }
    Ok(Value::Sequence(batch.dtype(), Arc::new(streams)))
}

/// The planned streams, with the batch's `new` rows after their own.
fn append(
    cx: &NodeContext<'_>,
    cache: &Value,
    plan: &Value,
    new: &Tensor,
    dtype: DType,
) -> Result<Vec<Tensor>> {
    let [batch, steps, heads, depth] = std::array::from_fn(|axis| new.shape()[axis]);
    let mut streams = Vec::new();
    for (index, (old, kept)) in planned_rows(cache, plan, new, dtype)?
        .into_iter()
        .enumerate()
    {
        cx.tick(16)?;
        let added = if index < batch { steps } else { 0 };
        if let Some(old) = old.filter(|old| added == 0 && old.shape()[0] == kept) {
            streams.push(old.clone());
            continue;
        }
        let mut stream = cx.zeros(dtype, &[kept.saturating_add(added), heads, depth])?;
        let mut output = Output::new(cx, &mut stream)?;
        let row = heads * depth;
        if let Some(old) = old {
            output.copy(0, Input::new(old), 0, kept * row)?;
        }
        let new = Input::new(new);
        for at in 0..added * row {
            cx.tick(1)?;
            output.set_float(kept * row + at, new.float(index * steps * row + at));
        }
        streams.push(stream);
    }
    Ok(streams)
}

fn attend(
    cx: &NodeContext<'_>,
    attention: &CachedAttention,
    operands: &[Value],
    results: &[Fact],
) -> Result<Vec<Value>> {
    let [
        query,
        key,
        value,
        old_keys,
        old_values,
        plan,
        sinks,
        mask @ ..,
    ] = operands
    else {
        unreachable!("the type rule counts the operands");
    };
    let dtype = results[1].dtype();
    let keys = append(cx, old_keys, plan, key.tensor()?, dtype)?;
    let values = append(cx, old_values, plan, value.tensor()?, dtype)?;
    let mut y = cx.zeros(results[0].dtype(), &fixed_shape(&results[0])?)?;
    if !y.is_empty() {
        let job = Job {
            cx,
            attention,
            query: Input::new(query.tensor()?),
            sinks: Input::new(sinks.tensor()?),
            mask: mask.first().map(Value::tensor).transpose()?,
        };
        let mut output = Output::new(cx, &mut y)?;
        for stream in 0..job.query.shape[0] {
            job.attend_stream(stream, &keys[stream], &values[stream], &mut output)?;
        }
    }
    let [keys, values] = [keys, values].map(|streams| Value::Sequence(dtype, Arc::new(streams)));
    Ok(vec![y.into(), keys, values])
}

struct Job<'a> {
    cx: &'a NodeContext<'a>,
    attention: &'a CachedAttention,
    query: Input<'a>,
    sinks: Input<'a>,
    mask: Option<&'a Tensor>,
}

impl Job<'_> {
    fn attend_stream(
        &self,
        stream: usize,
        keys: &Tensor,
        values: &Tensor,
        y: &mut Output<'_>,
    ) -> Result<()> {
        let Self { cx, attention, .. } = *self;
        let [_, queries, heads, depth] = std::array::from_fn(|axis| self.query.shape[axis]);
        let [length, key_heads, value_depth] = std::array::from_fn(|axis| values.shape()[axis]);
        if let Some(mask) = self.mask {
            check_mask(mask, length)?;
        }
        let keys = Input::new(keys).floats(cx)?;
        let values = Input::new(values).floats(cx)?;
        let mut sums = cx.scratch(value_depth, |_| 0.0)?;
        for own in 0..queries * heads {
            let (query, head) = (own / heads, own % heads);
            let row = stream * queries * heads + own;
            let key_head = head / (heads / key_heads);
            let visible = attention.visible(length - queries + query, length);

            // Score the query against each key that it sees, and then against the sink.
            let query_row = cx.scratch(depth, |k| self.query.float(row * depth + k))?;
            let mut weights = cx.scratch_with_capacity(visible.len() + 1)?;
            for position in visible.clone() {
                cx.tick(4 + depth / 2)?;
                let key_row = &keys[(position * key_heads + key_head) * depth..];
                let dot: f64 = query_row.iter().zip(key_row).map(|(q, k)| q * k).sum();
                let mut score = dot * f64::from(attention.scale);
                if let Some(cap) = attention.softcap.map(f64::from) {
                    score = cap * (score / cap).tanh();
                }
                score += self.bias([stream, head, query], length - position);
                // As in plain attention, a huge mask swallows the score.
                weights.push(if y.dtype == DType::F64 {
                    score
                } else {
                    f64::from(score as f32)
                });
            }
            weights.push(self.sinks.float(head));
            softmax_in_place(cx, &mut weights)?;

            sums.fill(0.0);
            for (position, &weight) in visible.zip(weights.iter()) {
                cx.tick(1 + value_depth / 4)?;
                let is_dropped = attention.nan_to_zero && weight.is_nan();
                let weight = if is_dropped { 0.0 } else { weight };
                let value_row = &values[(position * key_heads + key_head) * value_depth..];
                for (sum, element) in sums.iter_mut().zip(value_row) {
                    *sum += weight * element;
                }
            }
            y.set_floats(row * value_depth, &sums)?;
        }
        Ok(())
    }

    /// The mask's element in this row, so many columns before its end.
    fn bias(&self, row: [usize; 3], from_end: usize) -> f64 {
        let Some(mask) = self.mask else {
            return 0.0;
        };
        let shape = mask.shape();
        let row = (0..3).fold(0, |outer, axis| {
            outer * shape[axis] + row[axis] % shape[axis]
        });
        Input::new(mask).float((row + 1) * shape[3] - from_end)
    }
}
