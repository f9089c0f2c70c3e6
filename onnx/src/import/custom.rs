//! Nodes of operators that the user defines.

use std::sync::Arc;

use tindra_ir::op::{Attribute, Attributes, Custom, CustomOperator, OptionalOp};
use tindra_ir::{DType, Op, TensorType};

use super::{Node, Term};
use crate::error::{Result, unsupported};
use crate::proto::Kind;

/// The node of a user's operator. An input that is left out before the last is an empty optional.
pub fn lower<'a>(n: &Node<'_, 'a>, operator: &Arc<dyn CustomOperator>) -> Result<Vec<Term<'a>>> {
    let mut attributes = Attributes::new();
    for &(name, proto) in &n.attributes {
        let is = |kind: Kind| proto.kind == kind as i32;
        let value = match &proto.t {
            Some(tensor) if is(Kind::Tensor) => {
                Attribute::Tensor(n.frame.importer.constant(tensor)?.load()?)
            }
            _ if is(Kind::Int) => Attribute::Int(proto.i.unwrap_or_default()),
            _ if is(Kind::Float) => Attribute::Float(proto.f.unwrap_or_default()),
            _ if is(Kind::String) => Attribute::Bytes(proto.s.clone().unwrap_or_default()),
            _ if is(Kind::Ints) => Attribute::Ints(proto.ints.clone()),
            _ if is(Kind::Floats) => Attribute::Floats(proto.floats.clone()),
            _ if is(Kind::Strings) => Attribute::BytesList(proto.strings.clone()),
            _ => {
                return Err(unsupported!(
                    "the kind of attribute {name:?}, on a user-defined operator"
                ));
            }
        };
        attributes.insert(name.to_owned(), value);
    }
    let absent = || {
        let any_type = TensorType::unranked(DType::F32).into();
        n.apply(Op::Optional(OptionalOp::Empty(any_type)), &[])
    };
    let operands: Vec<_> = (0..n.input_count())
        .map(|index| n.slot(index).optional().unwrap_or_else(absent))
        .collect();
    let custom = Custom::new(
        n.proto.domain(),
        &n.proto.op_type,
        attributes,
        operator.clone(),
    );
    Ok(n.node(Op::Custom(custom), &operands))
}
