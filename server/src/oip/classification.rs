//! Triton's classification: the best classes of an output, as text such as `0.999995:7:seven`.

use std::cmp::Ordering;

use tindra::{DType, Tensor};

use crate::failure::{Answer, require};

/// The most classes in one answer, each of which is a string.
const MOST_CLASSES: usize = 1 << 20;

/// The shape and the texts of the `count` best classes: of each row, or else of the whole tensor.
pub(super) fn classify(
    scores: &Tensor,
    count: usize,
    by_row: bool,
    labels: &[String],
) -> Answer<(Vec<usize>, Vec<String>)> {
    require!(scores.dtype() != DType::Bool, "it cannot be classified");
    let rows = scores.shape().first().copied().filter(|_| by_row);
    let width = scores.len() / rows.unwrap_or(1).max(1);
    let count = count.min(width);
    require!(
        rows.unwrap_or(1) * count <= MOST_CLASSES,
        "at most {MOST_CLASSES} classes can be given"
    );

    let decimals = if scores.dtype().is_float() { 6 } else { 0 };
    let mut texts = Vec::new();
    for row in scores.to_floats()?.chunks(width.max(1)) {
        // NaN is never a best class, and the first of equals is the better.
        let better_first = |&a: &usize, &b: &usize| {
            let by_nan = row[a].is_nan().cmp(&row[b].is_nan());
            let by_score = row[b].partial_cmp(&row[a]).unwrap_or(Ordering::Equal);
            by_nan.then(by_score).then(a.cmp(&b))
        };
        let mut classes: Vec<usize> = (0..width).collect();
        if count < width {
            classes.select_nth_unstable_by(count, better_first);
            classes.truncate(count);
        }
        classes.sort_unstable_by(better_first);
        texts.extend(classes.into_iter().map(|class| match labels.get(class) {
            Some(label) if !label.is_empty() => {
                format!("{:.decimals$}:{class}:{label}", row[class])
            }
            _ => format!("{:.decimals$}:{class}", row[class]),
        }));
    }
    Ok((rows.into_iter().chain([count]).collect(), texts))
}
