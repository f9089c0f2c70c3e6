//! Linear models.

use tindra_ir::DType;

use super::scores::{Transform, best_class, class_above};
use super::{as_matrix, class_labels, float_list, matrix};
use crate::error::{Result, ensure};
use crate::import::{Node, Term};
use crate::operators::{Operator, many, one};
use crate::proto::ML;

pub const TABLE: &[Operator] = &[
    many(
        "LinearClassifier",
        "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform",
        classify,
    )
    .of(ML)
    .ignoring("multi_class"),
    one(
        "LinearRegressor",
        "coefficients intercepts post_transform targets",
        |n| {
            let scores = scores(n, n.count("targets").unwrap_or(1))?;
            Ok(Transform::of(n)?.apply(scores))
        },
    )
    .of(ML),
];

fn scores<'a>(n: &Node<'_, 'a>, columns: usize) -> Result<Term<'a>> {
    let x = as_matrix(n.first_input()).cast(DType::F32);
    let intercepts = float_list(n, "intercepts").filter(|list| !list.is_empty());
    let count = intercepts.as_ref().map_or(columns, |list| list.len());
    ensure!(
        count == columns,
        "there are {count} intercepts for {columns} targets"
    );
    let products = x.matmul_transposed(matrix(n, "coefficients", columns)?);
    Ok(products.plus(intercepts.map(|list| n.constant(list))))
}

fn classify<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let labels = class_labels(n, "classlabels_ints")?;
    let classes = labels.len();
    let columns = n
        .floats("intercepts")
        .map(<[f32]>::len)
        .filter(|&count| count > 0)
        .unwrap_or(classes);
    let (scores, transform) = (scores(n, columns)?, Transform::of(n)?);
    let (class, scores) = if (columns, classes) == (1, 2) {
        (
            class_above(scores, 0.0),
            transform.for_two_classes(n, scores, 1.0)?,
        )
    } else {
        ensure!(
            columns == classes,
            "there are {columns} intercepts for {classes} classes"
        );
        (best_class(scores), transform.apply(scores))
    };
    Ok(vec![n.constant(labels).gather(class, 0), scores])
}
