//! The operators of classical models, apart from their trees.

use tindra_backend::{Error, Result};
use tindra_ir::op::{FeatureOp, Lookup, Ngrams};
use tindra_ir::{DType, Tensor};

use super::KernelCall;
use crate::context::NodeContext;
use crate::dispatch::unknown;
use crate::element::{Input, Output};

pub fn run(call: &KernelCall<'_>, op: &FeatureOp) -> Result<Vec<Tensor>> {
    let [x] = call.required();
    call.fill(|y| match op {
        FeatureOp::Lookup(lookup) => look_up(lookup, x, y),
        FeatureOp::CountNgrams(ngrams) => count_ngrams(ngrams, x, y),
        FeatureOp::Hash { seed } => hash(*seed, x, y),
        FeatureOp::Couple => {
            let classes = x.shape[1];
            for (row, pairs) in x.tensor.as_slice()?.chunks(classes * classes).enumerate() {
                y.set_floats(row * classes, &couple(call.cx, pairs, classes)?)?;
            }
            Ok(())
        }
        _ => Err(unknown("such operator on features")),
    })
}

fn look_up(lookup: &Lookup, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let mut strings = x.tensor.strings().into_iter().flatten();
    for index in 0..x.len() {
        let string = strings.next().unwrap_or_default();
        y.cx.tick(4 + string.len() / 16)?;
        let position = match x.dtype {
            DType::String => lookup.find_string(string),
            DType::I64 => lookup.find_int(x.bits(index).cast_signed()),
            _ => lookup.find_float(x.float(index)),
        };
        y.set_bits(index, position as u64);
    }
    Ok(())
}

fn count_ngrams(ngrams: &Ngrams, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let rows = x.tensor.as_slice::<i64>()?.chunks(x.shape[1].max(1));
    for (row, items) in rows.enumerate() {
        for start in 0..items.len() {
            let rest = &items[start..];
            for skipped in 0..=ngrams.max_skip_count().min(rest.len().saturating_sub(2)) {
                let spaced = rest.iter().copied().step_by(skipped + 1);
                y.cx.tick(2)?;
                // A single item is the same whatever is skipped.
                for column in ngrams.prefixes(spaced).skip(skipped.min(1)) {
                    y.cx.tick(4)?;
                    if let Some(index) = column.map(|column| row * ngrams.columns() + column) {
                        let count = y.written(x).float(index);
                        y.set_float(index, count + 1.0);
                    }
                }
            }
        }
    }
    Ok(())
}

fn hash(seed: u32, x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    let mut strings = x.tensor.strings().into_iter().flatten();
    let numbers = x.tensor.bytes().chunks(x.dtype.bits() / 8);
    for (index, number) in numbers.take(x.len()).enumerate() {
        let mut bytes = strings.next().map_or(number, str::as_bytes);
        y.cx.tick(4 + bytes.len() / 4)?;
        let hash = murmur3::murmur3_32(&mut bytes, seed);
        y.set_bits(
            index,
            hash.map_err(|error| Error::Failed(error.to_string()))?
                .into(),
        );
    }
    Ok(())
}

/// Minimises `pᵀQp` over the probabilities `p`, one at a time. It stops early, at libsvm's
/// tolerance, since other engines' results are those of that point.
fn couple(cx: &NodeContext<'_>, pairs: &[f32], classes: usize) -> Result<Vec<f64>> {
    const MOST_ROUNDS: usize = 100;
    let tolerance = 0.005 / classes as f64;
    let wins = |i: usize, j: usize| f64::from(pairs[i * classes + j]);
    let q = cx.scratch(classes * classes, |index| {
        match (index / classes, index % classes) {
            (i, j) if i == j => (0..classes)
                .filter(|&j| j != i)
                .map(|j| wins(j, i).powi(2))
                .sum(),
            (i, j) => -wins(i, j) * wins(j, i),
        }
    })?;
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();

    let mut p = vec![1.0 / classes as f64; classes];
    for _ in 0..MOST_ROUNDS {
        cx.tick(q.len())?;
        let mut gradient: Vec<f64> = q.chunks(classes).map(|row| dot(row, &p)).collect();
        let mut objective = dot(&p, &gradient);
        if gradient
            .iter()
            .all(|slope| (slope - objective).abs() < tolerance)
        {
            break;
        }
        for (i, row) in q.chunks(classes).enumerate() {
            let step = (objective - gradient[i]) / row[i];
            let total = 1.0 + step;
            p[i] += step;
            objective = (objective + step * (step * row[i] + 2.0 * gradient[i])) / (total * total);
            for j in 0..classes {
                gradient[j] = (gradient[j] + step * row[j]) / total;
                p[j] /= total;
            }
        }
    }
    Ok(p)
}
