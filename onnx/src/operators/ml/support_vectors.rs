//! Support vector machines, laid out as libsvm has them, and distances between rows.

use tindra_ir::op::{FeatureOp, ReduceOp};
use tindra_ir::{DType, Op, Tensor};

use super::scores::{Transform, best_class, class_above};
use super::{as_matrix, class_labels, matrix};
use crate::error::{Result, ensure, invalid};
use crate::import::{Node, Term, list};
use crate::operators::{Operator, many, microsoft, one};
use crate::proto::ML;

pub const TABLE: &[Operator] = &[
    one("CDist", "metric", |n| {
        let [a, b] = n.required_inputs();
        let is_root = n.choice("metric", &[("sqeuclidean", false), ("euclidean", true)])?;
        let squares = squared_distances(a, b);
        Ok(if is_root { squares.sqrt() } else { squares })
    })
    .of(microsoft::DOMAIN),
    many(
        "SVMClassifier",
        "classlabels_ints classlabels_strings coefficients kernel_params kernel_type \
         post_transform prob_a prob_b rho support_vectors vectors_per_class",
        classify,
    )
    .of(ML)
    .ignoring("kernel_params kernel_type prob_a prob_b support_vectors"),
    one(
        "SVMRegressor",
        "coefficients kernel_params kernel_type n_supports one_class post_transform rho \
         support_vectors",
        regress,
    )
    .of(ML)
    .ignoring("kernel_params kernel_type support_vectors"),
];

/// The least probability of one class against another.
const LEAST_PROBABILITY: f64 = 1e-7;

#[derive(Clone, Copy)]
enum Kernel {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

/// From each row of `a` to each row of `b`, by one matrix product.
fn squared_distances<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    let of_a = (a * a).reduce(ReduceOp::Sum, &[1], true);
    let of_b = (b * b).reduce(ReduceOp::Sum, &[1], false);
    (a.matmul_transposed(b * -2.0) + of_b + of_a).max(0.0)
}

/// `[rows, vectors]`.
fn kernel_values<'a>(n: &Node<'_, 'a>, x: Term<'a>, count: usize) -> Result<Term<'a>> {
    use Kernel::{Linear, Polynomial, Radial, Sigmoid};
    let vectors = matrix(n, "support_vectors", count)?;
    let [gamma, offset, degree] = match *n.floats("kernel_params").unwrap_or_default() {
        [] => [0.0; 3],
        [gamma, offset, degree] => [gamma, offset, degree].map(f64::from),
        ref other => return Err(invalid!("there are {} kernel_params, not 3", other.len())),
    };
    let kernels = [
        ("LINEAR", Linear),
        ("POLY", Polynomial),
        ("RBF", Radial),
        ("SIGMOID", Sigmoid),
    ];
    Ok(match n.choice("kernel_type", &kernels)? {
        Linear => x.matmul_transposed(vectors),
        Polynomial => (x.matmul_transposed(vectors) * gamma + offset).pow(degree),
        Sigmoid => (x.matmul_transposed(vectors) * gamma + offset).tanh(),
        Radial => {
            // In `f32` the product would cancel most digits of a short distance.
            let squares = squared_distances(x.cast(DType::F64), vectors.cast(DType::F64));
            (squares.cast(DType::F32) * -gamma).exp()
        }
    })
}

/// The first `count` numbers of a list.
fn first_floats<'a>(n: &Node<'_, 'a>, name: &str, count: usize) -> Result<Term<'a>> {
    let numbers = n.floats(name).unwrap_or_default().get(..count);
    let numbers = numbers.ok_or_else(|| invalid!("{name} needs {count} numbers"))?;
    Ok(n.constant(Tensor::vector(numbers.to_vec())))
}

fn regress<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let mut x = as_matrix(n.first_input()).cast(DType::F32);
    if let Some(count @ 1..) = n.count("n_supports") {
        x = kernel_values(n, x, count)?;
    }
    let scores = x.matmul_transposed(matrix(n, "coefficients", 1)?) + first_floats(n, "rho", 1)?;
    let transform = Transform::of(n)?;
    if n.flag("one_class", false) {
        return Ok(scores
            .number(DType::F32, 1.0)
            .when(scores.greater(0.0), -1.0));
    }
    Ok(transform.apply(scores))
}

fn classify<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let x = as_matrix(n.first_input()).cast(DType::F32);
    let labels = class_labels(n, "classlabels_ints")?;
    let counts = n.counts("vectors_per_class").unwrap_or_default();
    let (class, scores) = if counts.iter().all(|&count| count == 0) {
        one_against_rest(n, x, labels.len())?
    } else {
        let (lists, classes) = (counts.len(), labels.len());
        ensure!(
            lists == classes && classes > 1,
            "there are vectors for {lists} of {classes} classes"
        );
        one_against_one(n, x, &counts)?
    };
    Ok(vec![n.constant(labels).gather(class, 0), scores])
}

/// Without support vectors, each class has a row of coefficients.
fn one_against_rest<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    classes: usize,
) -> Result<(Term<'a>, Term<'a>)> {
    let scores =
        x.matmul_transposed(matrix(n, "coefficients", classes)?) + first_floats(n, "rho", 1)?;
    let mut class = best_class(scores);
    if classes == 2 {
        // The second class also wins if either score is high.
        let coefficients = n.floats("coefficients").unwrap_or_default();
        let is_positive = coefficients.iter().all(|&coefficient| coefficient >= 0.0);
        let threshold = if is_positive {
            0.5f32.next_down().into()
        } else {
            0.0
        };
        class = class.max(class_above(
            scores.reduce(ReduceOp::Max, &[1], true),
            threshold,
        ));
    }
    Ok((class, Transform::of(n)?.apply(scores)))
}

/// Each pair of classes has a decision, which is a vote for the first if it is positive.
fn one_against_one<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    counts: &[usize],
) -> Result<(Term<'a>, Term<'a>)> {
    let classes = counts.len();
    let pair_count = classes * (classes - 1) / 2;
    let rho = first_floats(n, "rho", pair_count)?;
    let total = counts
        .iter()
        .fold(0, |sum: usize, &count| sum.saturating_add(count));
    let values = kernel_values(n, x, total)?;
    let coefficients = matrix(n, "coefficients", classes - 1)?;
    ensure!(
        coefficients.fixed_size(1) == Some(total as i64),
        "the coefficients do not suit {total} vectors"
    );

    // What each class's vectors add to its decision against each other class.
    let mut shares = Vec::new();
    let mut start = 0;
    for &count in counts {
        let end = start + count as i64;
        shares.push(
            values
                .slice(1, start, end)
                .matmul_transposed(coefficients.slice(1, start, end)),
        );
        start = end;
    }
    let shares = n.concat(&shares, 1);
    let pairs = || (0..classes).flat_map(|i| (i + 1..classes).map(move |j| (i, j)));
    let share_of =
        |own: usize, other: usize| (own * (classes - 1) + other - usize::from(other > own)) as i64;
    let firsts = Vec::from_iter(pairs().map(|(i, j)| share_of(i, j)));
    let seconds = Vec::from_iter(pairs().map(|(i, j)| share_of(j, i)));
    let decisions =
        shares.gather(n.vector(&firsts), 1) + shares.gather(n.vector(&seconds), 1) + rho;

    // `[rows, classes, classes]`, from each pair's number for its first class and for its second.
    let mut sources = vec![2 * pair_count as i64; classes * classes];
    for (pair, (i, j)) in pairs().enumerate() {
        sources[i * classes + j] = pair as i64;
        sources[j * classes + i] = (pair_count + pair) as i64;
    }
    let sources = n.constant(Tensor::from_vec(&[classes, classes], sources)?);
    let as_table = |first: Term<'a>| {
        let diagonal = first.zeros(list![first.size(0), 1]);
        n.concat(&[first, first.negated() + 1.0, diagonal], 1)
            .gather(sources, 1)
    };
    let votes =
        as_table(decisions.greater(0.0).cast(DType::F32)).reduce(ReduceOp::Sum, &[2], false);

    let transform = Transform::of(n)?;
    let scores = if n.floats("prob_a").is_some_and(|list| !list.is_empty()) {
        let logits = decisions * first_floats(n, "prob_a", pair_count)?
            + first_floats(n, "prob_b", pair_count)?;
        let wins = logits
            .negated()
            .sigmoid()
            .max(LEAST_PROBABILITY)
            .min(1.0 - LEAST_PROBABILITY);
        transform.apply(as_table(wins).apply(Op::Feature(FeatureOp::Couple), &[]))
    } else if classes == 2 {
        let total = if transform == Transform::None {
            0.0
        } else {
            1.0
        };
        transform.for_two_classes(n, decisions, total)?
    } else {
        transform.apply(decisions)
    };
    Ok((best_class(votes), scores))
}
