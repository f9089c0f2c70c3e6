//! The domain `ai.onnx.ml`. Its specification leaves much open, and exporters write for ONNX
//! Runtime. So that is the reference, oddities included.

pub mod encoders;
pub mod linear;
pub mod preprocessing;
mod scores;
pub mod support_vectors;
pub mod trees;

use tindra_ir::Tensor;

use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Term, list};

pub const NEWEST_OPSET: i64 = 5;

/// `[rows, features]`. A vector is one row.
fn as_matrix(x: Term<'_>) -> Term<'_> {
    match x.rank() {
        Some(2) => x,
        Some(0 | 1) => x.reshape(list![1, x.shape().product()]),
        Some(_) => x.flatten(1),
        None => x.reshape(list![x.sizes(0, -1).product(), x.size(-1)]),
    }
}

/// A list that is given in exactly one of several attributes. An empty one counts as none.
fn one_of(what: &str, lists: impl IntoIterator<Item = Option<Tensor>>) -> Result<Tensor> {
    let mut given = lists.into_iter().flatten().filter(|list| !list.is_empty());
    let list = given.next().ok_or_else(|| invalid!("it has no {what}"))?;
    ensure!(given.next().is_none(), "it has {what} of several types");
    let length = list.len();
    Ok(list.reshape(&[length])?)
}

fn int_list(n: &Node<'_, '_>, name: &str) -> Option<Tensor> {
    n.ints(name).map(|list| Tensor::vector(list.to_vec()))
}

fn float_list(n: &Node<'_, '_>, name: &str) -> Option<Tensor> {
    n.floats(name).map(|list| Tensor::vector(list.to_vec()))
}

fn stored_list(n: &Node<'_, '_>, name: &str) -> Result<Option<Tensor>> {
    Ok(n.tensor(name)?
        .map(|constant| constant.load())
        .transpose()?)
}

/// `ints` names the attribute for labels that are integers.
fn class_labels(n: &Node<'_, '_>, ints: &str) -> Result<Tensor> {
    one_of(
        "class labels",
        [int_list(n, ints), n.strings("classlabels_strings")?],
    )
}

/// A constant of so many rows.
fn matrix<'a>(n: &Node<'_, 'a>, name: &str, rows: usize) -> Result<Term<'a>> {
    let numbers = n.floats(name).unwrap_or_default();
    let count = numbers.len();
    ensure!(
        count > 0 && count.is_multiple_of(rows),
        "the {count} {name} are not {rows} rows"
    );
    Ok(n.constant(Tensor::from_vec(&[rows, count / rows], numbers.to_vec())?))
}
