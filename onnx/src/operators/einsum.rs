//! `Einsum` as transposes and matrix products: operands are taken from left to right, and an axis
//! is summed away as soon as nothing later needs it.

use std::collections::HashMap;

use tindra_ir::op::ReduceOp;

use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Operand, Term, list};

/// A letter's code, or a number below [`FIRST_LETTER`] for an axis under the ellipsis, counted so
/// that they align at their ends.
type Label = u8;
const FIRST_LETTER: Label = b'A';

struct Labelled<'a> {
    x: Term<'a>,
    labels: Vec<Label>,
}

/// The labels of one term of the equation, if the ellipsis stands for `hidden` axes.
fn labels(term: &str, hidden: impl FnOnce(usize) -> Result<usize>) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    ensure!(
        before
            .bytes()
            .chain(after.bytes())
            .all(|byte| byte.is_ascii_alphabetic()),
        "{term:?} is no list of axes"
    );
    let hidden = if term.contains("...") {
        hidden(before.len() + after.len())?
    } else {
        0
    };
    Ok(before
        .bytes()
        .chain(FIRST_LETTER - hidden as Label..FIRST_LETTER)
        .chain(after.bytes())
        .collect())
}

impl<'a> Labelled<'a> {
    fn axis(&self, label: Label) -> usize {
        self.labels
            .iter()
            .position(|&own| own == label)
            .unwrap_or_default()
    }

    fn picked(&self, keep: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(keep).collect()
    }

    /// Takes the diagonal wherever a label repeats.
    fn diagonals(mut self) -> Self {
        while let Some(second) = (0..self.labels.len()).find(|&k| self.axis(self.labels[k]) < k) {
            let [i, j] = [self.axis(self.labels[second]), second].map(|axis| axis as i64);
            let [rows, columns] =
                [i, j].map(|axis| self.x.size(axis).range_from(0).aligned(self.x, axis));
            self.x = self
                .x
                .when(rows.equals(columns), 0)
                .reduce(ReduceOp::Sum, &[j], false);
            self.labels.remove(second);
        }
        self
    }

    fn summed_but(self, keep: impl Fn(&Label) -> bool) -> Self {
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
            labels: self.picked(keep),
        }
    }

    fn arranged(&self, order: &[Label]) -> Term<'a> {
        if order.is_empty() {
            self.x
        } else {
            self.x.transpose(
                &order
                    .iter()
                    .map(|&label| self.axis(label))
                    .collect::<Vec<_>>(),
            )
        }
    }

    /// As `[batch..., rows, columns]`, with the sizes of the axes that make up the rows.
    fn as_matrices(
        &self,
        batch: &[Label],
        rows: &[Label],
        columns: &[Label],
    ) -> (Term<'a>, Term<'a>) {
        let x = self.arranged(&[batch, rows, columns].concat());
        let (first, second) = (batch.len() as i64, (batch.len() + rows.len()) as i64);
        let row_sizes = x.sizes(first, second);
        (
            x.reshape(list![
                x.sizes(0, first),
                row_sizes.product(),
                x.sizes(second, i64::MAX).product()
            ]),
            row_sizes,
        )
    }

    /// Broadcasts the axes that are about to be summed, which would otherwise be flattened into
    /// rows that do not match.
    fn stretch_with(&mut self, other: &mut Self, summed: &[Label]) {
        for &label in summed {
            let (own, others) = (self.axis(label) as i64, other.axis(label) as i64);
            let (own_size, other_size) = (self.x.size(own), other.x.size(others));
            // The product checks a single axis by itself, and an `Expand` would keep it from
            // fusing.
            let may_mislead = summed.len() > 1
                || [own_size, other_size]
                    .iter()
                    .any(|size| size.ints() == Some(vec![1]));
            if may_mislead && (own_size - other_size).ints() != Some(vec![0]) {
                self.x = self.x.expand(list![other_size, self.x.ones_from(own + 1)]);
                other.x = other
                    .x
                    .expand(list![own_size, other.x.ones_from(others + 1)]);
            }
        }
    }

    fn times(self, other: Self, needed: &[Label]) -> Self {
        let mut left =
            self.summed_but(|label| needed.contains(label) || other.labels.contains(label));
        let mut right =
            other.summed_but(|label| needed.contains(label) || left.labels.contains(label));
        let batch = left.picked(|label| right.labels.contains(label) && needed.contains(label));
        let summed = left.picked(|label| !needed.contains(label));
        left.stretch_with(&mut right, &summed);
        let (rows, columns) = (
            left.picked(|l| !right.labels.contains(l)),
            right.picked(|l| !left.labels.contains(l)),
        );
        let ((a, row_sizes), (b, column_sizes)) = (
            left.as_matrices(&batch, &rows, &summed),
            right.as_matrices(&batch, &columns, &summed),
        );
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
    (0..).zip(labels).all(|(axis, label)| {
        x.fixed_size(axis)
            .is_none_or(|size| *sizes.entry(label).or_insert(size) == size)
    })
}

pub fn einsum<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    const MOST_OPERANDS: usize = 64;
    let equation: String = n
        .required("equation", Node::text)
        .split_whitespace()
        .collect();
    let (left, right) = equation
        .split_once("->")
        .map_or((equation.as_str(), None), |(left, right)| {
            (left, Some(right))
        });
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
    for (term, x) in left.split(',').zip(inputs) {
        let labels = labels(term, |named| {
            Ok((x.known_rank()? as usize).saturating_sub(named))
        })?;
        let fits = labels.len() <= 32 && x.rank().is_none_or(|rank| rank == labels.len());
        ensure!(
            fits && has_square_diagonals(x, &labels),
            "{term:?} does not suit {}",
            x.fact().ty()
        );
        // The transpose gives an input of unknown rank the one that its labels say.
        operands.push(Labelled {
            x: if labels.is_empty() {
                x
            } else {
                x.transpose(&(0..labels.len()).collect::<Vec<_>>())
            },
            labels,
        });
    }
    let all: Vec<Label> = operands
        .iter()
        .flat_map(|operand| operand.labels.clone())
        .collect();
    let uses = |label: &Label| all.iter().filter(|other| *other == label).count();
    let output = match right {
        Some(term) => labels(term, |_| {
            Ok((0..FIRST_LETTER).filter(|label| uses(label) > 0).count())
        })?,
        None => (0..=b'z')
            .filter(|label| uses(label) == 1 || (*label < FIRST_LETTER && uses(label) > 0))
            .collect(),
    };
    let is_sound = output
        .iter()
        .enumerate()
        .all(|(k, label)| uses(label) > 0 && !output[..k].contains(label));
    ensure!(
        is_sound,
        "the output of {equation:?} repeats an axis, or has one that no input has"
    );

    let mut rest = operands
        .into_iter()
        .map(Labelled::diagonals)
        .collect::<Vec<_>>()
        .into_iter();
    let mut total = rest.next().ok_or_else(|| invalid!("it has no inputs"))?;
    while let Some(next) = rest.next() {
        let later = rest.as_slice().iter().flat_map(|operand| &operand.labels);
        total = total.times(next, &later.chain(&output).copied().collect::<Vec<_>>());
    }
    Ok(total
        .summed_but(|label| output.contains(label))
        .arranged(&output))
}
