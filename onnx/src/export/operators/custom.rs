//! A user's operator, as the node that it came from.

use tindra_ir::Op;
use tindra_ir::op::{Attribute, Custom, OptionalOp};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::types;
use crate::proto::{Kind, TensorProto};

pub fn spell<'a>(n: &IrNode<'a>, custom: &Custom) -> Result<Draft<'a>> {
    let inputs = n.values().iter().enumerate().map(|(index, &value)| {
        let is_empty = matches!(
            n.scope.graph.definition(value),
            Some((Op::Optional(OptionalOp::Empty(_)), _))
        );
        // An empty optional is an input that is left out. But leaving out the last would change
        // their number.
        let is_last = !n.has(index + 1);
        (!is_empty || is_last).then(|| n.operand(index))
    });
    let mut draft = Draft::custom(n.scope.writer, custom.domain(), custom.name()).inputs(inputs);
    for (name, attribute) in custom.attributes() {
        draft = match attribute.clone() {
            Attribute::Int(value) => draft.int(name, value),
            Attribute::Float(value) => draft.float(name, value),
            Attribute::Bytes(bytes) => {
                draft.attribute(name, Kind::String, |proto| proto.s = Some(bytes))
            }
            Attribute::Tensor(tensor) => {
                let raw_data = Some(tensor.bytes().to_vec());
                let tensor = TensorProto {
                    raw_data,
                    ..types::tensor(name, &tensor.into())
                };
                draft.attribute(name, Kind::Tensor, |proto| proto.t = Some(Box::new(tensor)))
            }
            Attribute::Ints(values) => {
                draft.attribute(name, Kind::Ints, |proto| proto.ints = values)
            }
            Attribute::Floats(values) => {
                draft.attribute(name, Kind::Floats, |proto| proto.floats = values)
            }
            Attribute::BytesList(texts) => {
                draft.attribute(name, Kind::Strings, |proto| proto.strings = texts)
            }
            other => return Err(unknown(other)),
        };
    }
    Ok(draft)
}
