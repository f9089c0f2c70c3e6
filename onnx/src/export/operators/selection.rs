//! Operators that compare elements to choose among them.

use tindra_ir::DType::{self, BF16, F16, F32, F64};
use tindra_ir::op::family::Selection;

use super::IrNode;
use crate::error::Result;
use crate::export::draft::Draft;
use crate::export::support::Support;

pub fn spell<'a>(n: &IrNode<'a>, op: Selection) -> Result<Draft<'a>> {
    Ok(match op {
        Selection::ArgExtreme {
            axis,
            greatest,
            last,
        } => n
            .pass(if greatest { "ArgMax" } else { "ArgMin" })
            .int("axis", axis)
            .flag("select_last_index", last),
        Selection::TopK { axis, greatest } => n
            .with_lists("TopK")
            .int("axis", axis)
            .int("largest", greatest.into()),
        Selection::Unique { axis, sorted } => n
            .pass("Unique")
            .int("axis", axis)
            .int("sorted", sorted.into()),
        Selection::NonZero => n.pass("NonZero"),
        Selection::NonMaxSuppression { centred } => {
            non_max_suppression(n).flag("center_point_box", centred)
        }
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("TopK", BF16) => Support::Since(24),
        ("Unique", BF16) => Support::Since(28),
        ("NonMaxSuppression", F16 | BF16 | F64) => Support::Never,
        _ => return None,
    })
}

fn non_max_suppression<'a>(n: &IrNode<'a>) -> Draft<'a> {
    let [_boxes, _scores, most] = n.positions();
    let mut inputs = n.operands();
    inputs[most] = n.indices(most);
    let are_f32 = (0..inputs.len()).all(|index| index == most || inputs[index].dtype == F32);
    n.node("NonMaxSuppression", &inputs)
        .when(!are_f32, Draft::private)
}
