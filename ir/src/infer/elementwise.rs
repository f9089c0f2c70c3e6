use super::{broadcast, expect_float, expect_number, same_dtype, tensor_type};
use crate::error::{Result, ensure};
use crate::op::{BinaryOp, UnaryOp};
use crate::{DType, Dim, Fact, TensorType};

pub fn unary(op: UnaryOp, x: &Fact) -> Result<Fact> {
    let dtype = match op {
        UnaryOp::Not => {
            ensure!(
                x.dtype() == DType::Bool,
                "Not needs bool, but got {}",
                x.dtype()
            );
            DType::Bool
        }
        UnaryOp::IsNan => {
            ensure!(
                x.dtype().is_float(),
                "IsNan needs floats, but got {}",
                x.dtype()
            );
            DType::Bool
        }
        UnaryOp::Abs | UnaryOp::Neg | UnaryOp::Sign | UnaryOp::Relu => expect_number(x.dtype())?,
        _ => expect_float(x.dtype())?,
    };
    Ok(combine(
        tensor_type(dtype, x.shape()),
        [x],
        |[x]| match op {
            UnaryOp::Neg => x * -1,
            UnaryOp::Abs => x.greater(&(x * -1)),
            UnaryOp::Not => Dim::from(1) - x,
            _ => Dim::UNKNOWN,
        },
    ))
}

pub fn binary(op: BinaryOp, a: &Fact, b: &Fact) -> Result<Fact> {
    let dtype = if op == BinaryOp::Pow {
        expect_number(b.dtype()).and(Ok(a.dtype()))?
    } else {
        same_dtype(&[a, b])?
    };
    let is_logical = matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor);
    let is_shift = matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight);
    ensure!(
        !((is_logical || is_shift) && dtype.is_float()),
        "{} needs bool or integers, but got {dtype}",
        op.name()
    );
    if !(dtype == DType::Bool && (is_logical || op == BinaryOp::Equal)) {
        expect_number(dtype)?;
    }
    let ty = tensor_type(
        if op.is_comparison() {
            DType::Bool
        } else {
            dtype
        },
        common_shape(&[a, b])?,
    );
    if is_logical && dtype != DType::Bool {
        return Ok(ty.into());
    }
    Ok(combine(ty, [a, b], |[a, b]| symbolic(op, a, b)))
}

fn symbolic(op: BinaryOp, a: &Dim, b: &Dim) -> Dim {
    // Truncation and flooring agree where neither side is negative.
    let natural = Dim::from(0).is_at_most(a) && Dim::from(0).is_at_most(b);
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul | BinaryOp::And => a * b,
        BinaryOp::Div if natural => a.div_floor(b),
        BinaryOp::Mod => a - a.div_floor(b) * b,
        BinaryOp::Fmod if natural => a - a.div_floor(b) * b,
        BinaryOp::Min => a.lesser(b),
        BinaryOp::Max | BinaryOp::Or => a.greater(b),
        BinaryOp::Equal => truth((a - b).is(0), a.is_below(b) || b.is_below(a)),
        BinaryOp::Less => truth(a.is_below(b), b.is_at_most(a)),
        BinaryOp::LessOrEqual => truth(a.is_at_most(b), b.is_below(a)),
        BinaryOp::Greater => symbolic(BinaryOp::Less, b, a),
        BinaryOp::GreaterOrEqual => symbolic(BinaryOp::LessOrEqual, b, a),
        _ => Dim::UNKNOWN,
    }
}

fn truth(always: bool, never: bool) -> Dim {
    if always || never {
        i64::from(always).into()
    } else {
        Dim::UNKNOWN
    }
}

pub fn select(condition: &Fact, a: &Fact, b: &Fact) -> Result<Fact> {
    ensure!(
        condition.dtype() == DType::Bool,
        "the condition must be bool, not {}",
        condition.dtype()
    );
    let ty = tensor_type(same_dtype(&[a, b])?, common_shape(&[condition, a, b])?);
    Ok(combine(
        ty,
        [condition, a, b],
        |[condition, a, b]| match condition.fixed() {
            Some(0) => b.clone(),
            Some(_) => a.clone(),
            None => Dim::UNKNOWN,
        },
    ))
}

pub fn cast(to: DType, x: &Fact) -> Fact {
    combine(tensor_type(to, x.shape()), [x], |[x]| match to {
        DType::Bool => Dim::from(1) - symbolic(BinaryOp::Equal, x, &0.into()),
        _ => x.clone(),
    })
}

pub fn bit_cast(to: DType, x: &Fact) -> Result<Fact> {
    ensure!(
        to.bits() == x.dtype().bits(),
        "{} and {to} differ in width",
        x.dtype()
    );
    Ok(tensor_type(to, x.shape()).into())
}

fn common_shape(operands: &[&Fact]) -> Result<Option<Vec<Dim>>> {
    let Some(shapes) = operands
        .iter()
        .map(|x| x.shape())
        .collect::<Option<Vec<_>>>()
    else {
        return Ok(None);
    };
    shapes
        .into_iter()
        .try_fold(Vec::new(), |common, shape| broadcast(&common, shape))
        .map(Some)
}

/// Follows the elements through `function`, where each operand has one of them or as many as the
/// result.
fn combine<const N: usize>(
    ty: TensorType,
    operands: [&Fact; N],
    function: impl Fn([&Dim; N]) -> Dim,
) -> Fact {
    let elements = operands
        .iter()
        .map(|x| x.elements())
        .collect::<Option<Vec<_>>>()
        .and_then(|lists| {
            let count = ty.shape()?.iter().product::<Dim>().size()?;
            let element = |i: usize| {
                function(std::array::from_fn(|k| {
                    &lists[k][i.min(lists[k].len() - 1)]
                }))
            };
            lists
                .iter()
                .all(|list| list.len() == 1 || list.len() == count)
                .then(|| (0..count).map(element).collect())
        });
    Fact::with_elements(ty, elements)
}
