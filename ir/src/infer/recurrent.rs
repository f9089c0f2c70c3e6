use super::{expect_float, expect_indices, expect_shape, ranked, same_dtype, unify};
use crate::error::{Result, ensure};
use crate::op::{Cell, Recurrent, UnaryOp};
use crate::{Dim, Fact, TensorType};

pub fn recurrent(layer: &Recurrent, operands: &[&Fact]) -> Result<Vec<Fact>> {
    let states = if matches!(layer.cell, Cell::Lstm { .. }) {
        2
    } else {
        1
    };
    ensure!(
        operands.len() >= 5 + states && operands.len() < 5 + 2 * states,
        "it cannot take {} operands",
        operands.len()
    );
    let dtype = expect_float(same_dtype(&[&operands[..4], &operands[5..]].concat())?)?;
    let activations = layer.cell.usual_activations().len() * layer.direction.count();
    let are_functions = !layer
        .activations
        .iter()
        .any(|op| matches!(op, UnaryOp::Not | UnaryOp::IsNan));
    ensure!(
        layer.activations.len() == activations && are_functions,
        "it needs {activations} activations"
    );
    ensure!(
        layer.clip.is_none_or(|clip| clip > 0.0),
        "the clip must be positive"
    );

    let x = ranked("the input", operands[0], 3)?;
    let (directions, hidden) = (
        Dim::from(layer.direction.count()),
        ranked("the recurrence", operands[2], 3)?[2].clone(),
    );
    let rows = &hidden * layer.cell.gates();
    expect_shape(
        "the weights",
        operands[1],
        &[directions.clone(), rows.clone(), x[2].clone()],
    )?;
    expect_shape(
        "the recurrence",
        operands[2],
        &[directions.clone(), rows.clone(), hidden.clone()],
    )?;
    expect_shape("the bias", operands[3], &[directions.clone(), rows * 2])?;
    expect_indices("the lengths", operands[4])?;
    expect_shape("the lengths", operands[4], &x[1..2])?;
    let batch = unify("batch sizes", &x[1], &ranked("a state", operands[5], 3)?[1])?;
    let state = [directions.clone(), batch, hidden.clone()];
    operands[5..5 + states]
        .iter()
        .try_for_each(|initial| expect_shape("a state", initial, &state))?;
    operands
        .get(7)
        .map(|peepholes| expect_shape("the peepholes", peepholes, &[directions, hidden * 3]))
        .transpose()?;
    let mut results = vec![TensorType::new(dtype, &state).into(); 1 + states];
    results[0] = TensorType::new(dtype, [&x[..1], &state].concat()).into();
    Ok(results)
}
