//! Operators that prepare numeric features.

use tindra_ir::DType;
use tindra_ir::op::ReduceOp;

use super::{as_matrix, float_list, int_list, one_of};
use crate::error::{Result, ensure};
use crate::import::{Node, Term, list};
use crate::operators::{Operator, one};
use crate::proto::ML;

pub const TABLE: &[Operator] = &[
    one("ArrayFeatureExtractor", "", extract).of(ML),
    one("Binarizer", "threshold", |n| {
        let x = n.first_input();
        Ok(x.widened()
            .greater(n.float_or("threshold", 0.0))
            .cast(x.dtype()))
    })
    .of(ML),
    one("FeatureVectorizer", "inputdimensions", vectorize).of(ML),
    one(
        "Imputer",
        "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64",
        impute,
    )
    .of(ML)
    .ignoring("replaced_value_float replaced_value_int64"),
    one("Normalizer", "norm", normalize).of(ML),
    one("Scaler", "offset scale", scale).of(ML),
];

/// The indices, in any shape, pick from the last axis. A vector gives one row.
fn extract<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [x, indices] = n.required_inputs();
    let picked = x.gather(indices.reshape(list![indices.shape().product()]), -1);
    Ok(if x.known_rank()? == 1 {
        picked.unsqueeze(&[0])
    } else {
        picked
    })
}

/// Each input is cut or padded to its stated width.
fn vectorize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let (inputs, widths) = (n.inputs(), n.required("inputdimensions", Node::counts));
    ensure!(
        inputs.len() == widths.len(),
        "there are {} inputs for {} widths",
        inputs.len(),
        widths.len()
    );
    let fit = |(x, width): (Term<'a>, usize)| {
        let (x, width) = (as_matrix(x).cast(DType::F32), width as i64);
        let cut = x.slice(1, 0, width);
        let padding = (cut.size(1) * -1 + width).unsqueeze(&[0]);
        cut.pad(n.concat(&[n.vector(&[0; 3]), padding], 0), 0.0, None)
    };
    Ok(n.concat(&Vec::from_iter(inputs.into_iter().zip(widths).map(fit)), 1))
}

fn impute<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let lists = [
        float_list(n, "imputed_value_floats"),
        int_list(n, "imputed_value_int64s"),
    ];
    let values = n.constant(one_of("imputed values", lists)?).cast(x.dtype());
    let is_replaced = match n.float_or("replaced_value_float", 0.0) {
        _ if !x.dtype().is_float() => x.equals(n.int("replaced_value_int64").unwrap_or(0)),
        replaced if replaced.is_nan() => return Ok(x.when(x.equals(x), values)),
        replaced => x.equals(replaced),
    };
    Ok(values.when(is_replaced, x))
}

/// A row whose norm is 0 stays as it is. `MAX` is the greatest element, not the greatest magnitude.
fn normalize<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input().cast(DType::F32);
    type Norm<'a> = fn(Term<'a>) -> Term<'a>;
    let norms: [(&str, Norm<'a>); 3] = [
        ("MAX", |x| x.reduce(ReduceOp::Max, &[-1], true)),
        ("L1", |x| x.abs().reduce(ReduceOp::Sum, &[-1], true)),
        ("L2", |x| (x * x).reduce(ReduceOp::Sum, &[-1], true).sqrt()),
    ];
    let norm = n.choice("norm", &norms)?(x);
    Ok(x / n.number(DType::F32, 1.0).when(norm.equals(0.0), norm))
}

fn scale<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let x = x.cast(if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    });
    let list = |name| {
        let list = float_list(n, name).filter(|list| !list.is_empty());
        list.map(|list| n.constant(list).cast(x.dtype()))
    };
    let centred = list("offset").map_or(x, |offset| x - offset);
    Ok(list("scale")
        .map_or(centred, |scale| centred * scale)
        .cast(DType::F32))
}
