//! `Einsum` as transposes and matrix products: operands are taken from left to right, and an axis
//! is summed away as soon as nothing later needs it.

use std::collections::HashMap;

use tindra_ir::op::ReduceOp;

use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Term, list};

/// A letter's code, or a number below [`FIRST_LETTER`] for an axis under the ellipsis, counted so
/// that they align at their ends.
type Label = u8;
const FIRST_LETTER: Label = b'A';

const MOST_OPERANDS: usize = 64;
const MOST_AXES: usize = 32;

/// A tensor with a label for each axis.
struct Labelled<'a> {
    x: Term<'a>,
    labels: Vec<Label>,
}

/// The labels of subscripts such as `b...ij`. From the number of letters, `ellipsis_rank` tells for
/// how many axes the ellipsis stands.
fn parse_labels(
    subscripts: &str,
    ellipsis_rank: impl FnOnce(usize) -> Result<usize>,
) -> Result<Vec<Label>> {
    let (before, after) = subscripts.split_once("...").unwrap_or((subscripts, ""));
    let is_letters = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphabetic());
    ensure!(
        is_letters(before) && is_letters(after),
        "{subscripts:?} is no list of axes"
    );

    let mut labels = before.as_bytes().to_vec();
    if subscripts.contains("...") {
        let rank = ellipsis_rank(before.len() + after.len())?;
        labels.extend(FIRST_LETTER - rank as Label..FIRST_LETTER);
    }
    labels.extend(after.bytes());
    Ok(labels)
}

impl<'a> Labelled<'a> {
    /// The first axis that has this label.
    fn axis(&self, label: Label) -> usize {
        self.labels
            .iter()
            .position(|&own| own == label)
            .unwrap_or_default()
    }

    fn labels_where(&self, keep: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(keep).collect()
    }

    /// Takes the diagonal wherever a label repeats.
    fn diagonals(mut self) -> Self {
        while let Some((first, second)) = self.repeated_label() {
            let positions = |axis: i64| self.x.size(axis).range_from(0).aligned(self.x, axis);
            let is_on_diagonal = positions(first as i64).equals(positions(second as i64));
            let diagonal_only = self.x.when(is_on_diagonal, 0);
            self.x = diagonal_only.reduce(ReduceOp::Sum, &[second as i64], false);
            self.labels.remove(second);
        }
        self
    }

    /// Two axes that have the same label, if there are any.
    fn repeated_label(&self) -> Option<(usize, usize)> {
        (0..self.labels.len())
            .map(|axis| (self.axis(self.labels[axis]), axis))
            .find(|(first, axis)| first < axis)
    }

    /// Sums away the axes whose labels are not to be kept.
    fn sum_except(self, keep: impl Fn(&Label) -> bool) -> Self {
        let axes: Vec<i64> = (0..)
            .zip(&self.labels)
            .filter(|(_, label)| !keep(label))
            .map(|(axis, _)| axis)
            .collect();
        let x = if axes.is_empty() {
            self.x
        } else {
            self.x.reduce(ReduceOp::Sum, &axes, false)
        };
        Self {
            x,
            labels: self.labels_where(keep),
        }
    }

    /// The tensor, with its axes in this order.
    fn arranged(&self, order: &[Label]) -> Term<'a> {
        if order.is_empty() {
            return self.x;
        }
        let permutation: Vec<_> = order.iter().map(|&label| self.axis(label)).collect();
        self.x.transpose(&permutation)
    }

    /// As `[batch..., rows, columns]`, with the sizes of the axes that make up the rows.
    fn as_matrices(
        &self,
        batch: &[Label],
        rows: &[Label],
        columns: &[Label],
    ) -> (Term<'a>, Term<'a>) {
        let x = self.arranged(&[batch, rows, columns].concat());
        let rows_start = batch.len() as i64;
        let columns_start = rows_start + rows.len() as i64;
        let row_sizes = x.sizes(rows_start, columns_start);
        let batch_sizes = x.sizes(0, rows_start);
        let row_count = row_sizes.product();
        let column_count = x.sizes(columns_start, i64::MAX).product();
        let matrices = x.reshape(list![batch_sizes, row_count, column_count]);
        (matrices, row_sizes)
    }

    /// Broadcasts the axes that are about to be summed, which would otherwise be flattened into
    /// rows that do not match.
    fn broadcast_summed(&mut self, other: &mut Self, summed: &[Label]) {
        for &label in summed {
            let own_axis = self.axis(label) as i64;
            let other_axis = other.axis(label) as i64;
            let own_size = self.x.size(own_axis);
            let other_size = other.x.size(other_axis);
            // The matrix product checks a single axis by itself, and an `Expand` would keep it from
            // fusing.
            let needs_expand =
                summed.len() > 1 || own_size.is_known_to_be(1) || other_size.is_known_to_be(1);
            if needs_expand && !(own_size - other_size).is_known_to_be(0) {
                self.x = self
                    .x
                    .expand(list![other_size, self.x.ones_from(own_axis + 1)]);
                other.x = other
                    .x
                    .expand(list![own_size, other.x.ones_from(other_axis + 1)]);
            }
        }
    }

    /// The product of two operands, summed over the labels that are not `needed` later.
    fn contract(self, other: Self, needed: &[Label]) -> Self {
        // An axis that only one side has can be summed before the product.
        let mut left =
            self.sum_except(|label| needed.contains(label) || other.labels.contains(label));
        let mut right =
            other.sum_except(|label| needed.contains(label) || left.labels.contains(label));

        // Give each label its role in a batched matrix product.
        let batch =
            left.labels_where(|label| right.labels.contains(label) && needed.contains(label));
        let summed = left.labels_where(|label| !needed.contains(label));
        let rows = left.labels_where(|label| !right.labels.contains(label));
        let columns = right.labels_where(|label| !left.labels.contains(label));

        left.broadcast_summed(&mut right, &summed);
        let (a, row_sizes) = left.as_matrices(&batch, &rows, &summed);
        let (b, column_sizes) = right.as_matrices(&batch, &columns, &summed);
        let product = a.matmul_transposed(b);
        let x = product.reshape(list![product.sizes(0, -2), row_sizes, column_sizes]);
        Self {
            x,
            labels: [batch, rows, columns].concat(),
        }
    }
}

/// Whether the axes that share a label are of one size, as far as that is known.
fn has_square_diagonals(x: Term<'_>, labels: &[Label]) -> bool {
    let mut sizes = HashMap::new();
    for (axis, label) in (0..).zip(labels) {
        if let Some(size) = x.fixed_size(axis) {
            let first_size = *sizes.entry(label).or_insert(size);
            if size != first_size {
                return false;
            }
        }
    }
    true
}

fn label_input<'a>(mut x: Term<'a>, subscripts: &str) -> Result<Labelled<'a>> {
    let ellipsis_rank = |letters| Ok((x.known_rank()? as usize).saturating_sub(letters));
    let labels = parse_labels(subscripts, ellipsis_rank)?;
    let rank = labels.len();
    let rank_fits = rank <= MOST_AXES && x.rank().is_none_or(|own| own == rank);
    ensure!(
        rank_fits && has_square_diagonals(x, &labels),
        "{subscripts:?} does not suit {}",
        x.fact().ty()
    );
    // This transpose moves nothing, but gives an input of unknown rank the one that its labels say.
    if rank > 0 {
        x = x.transpose(&(0..rank).collect::<Vec<_>>());
    }
    Ok(Labelled { x, labels })
}

/// The labels of the output. Without subscripts for it, they are the axes under the ellipsis, and
/// then the letters that occur once, in alphabetical order.
fn output_labels(
    equation: &str,
    subscripts: Option<&str>,
    operands: &[Labelled<'_>],
) -> Result<Vec<Label>> {
    let uses = |label: Label| {
        let all = operands.iter().flat_map(|operand| &operand.labels);
        all.filter(|&&other| other == label).count()
    };
    let under_ellipsis = (0..FIRST_LETTER).filter(|&label| uses(label) > 0);
    let output = match subscripts {
        Some(subscripts) => parse_labels(subscripts, |_| Ok(under_ellipsis.count()))?,
        None => {
            let used_once = (FIRST_LETTER..=b'z').filter(|&label| uses(label) == 1);
            under_ellipsis.chain(used_once).collect()
        }
    };
    for (k, &label) in output.iter().enumerate() {
        ensure!(
            uses(label) > 0 && !output[..k].contains(&label),
            "the output of {equation:?} repeats an axis, or has one that no input has"
        );
    }
    Ok(output)
}

pub fn einsum<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let equation: String = n
        .required("equation", Node::text)
        .split_whitespace()
        .collect();
    let (left, right) = match equation.split_once("->") {
        Some((left, right)) => (left, Some(right)),
        None => (equation.as_str(), None),
    };
    let inputs = n.inputs();
    ensure!(
        left.split(',').count() == inputs.len(),
        "{equation:?} does not suit {} inputs",
        inputs.len()
    );
    ensure!(
        inputs.len() <= MOST_OPERANDS,
        "it has more than {MOST_OPERANDS} inputs"
    );
    let mut operands = Vec::new();
    for (subscripts, x) in left.split(',').zip(inputs) {
        operands.push(label_input(x, subscripts)?);
    }
    let output = output_labels(&equation, right, &operands)?;

    // Contract from left to right, keeping the axes that the output or a later operand needs.
    let operands: Vec<_> = operands.into_iter().map(Labelled::diagonals).collect();
    let mut rest = operands.into_iter();
    let mut total = rest.next().ok_or_else(|| invalid!("it has no inputs"))?;
    while let Some(next) = rest.next() {
        let later = rest.as_slice().iter().flat_map(|operand| &operand.labels);
        let needed: Vec<_> = later.chain(&output).copied().collect();
        total = total.contract(next, &needed);
    }
    let total = total.sum_except(|label| output.contains(label));
    Ok(total.arranged(&output))
}
