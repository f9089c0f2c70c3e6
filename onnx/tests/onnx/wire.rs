//! A model as a tree of protobuf fields that can be edited, whether or not the result makes sense.

use prost::encoding::{decode_varint, encode_varint};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    Port,
    Type,
    TensorType,
    Shape,
    Leaf,
}

impl Kind {
    fn of_field(self, number: u64) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) => Self::Node,
            (Self::Node, 5) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::Port,
            (Self::Port, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Shape, 1) | (Self::Model, 8) => Self::Leaf,
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub enum Payload {
    Number(i64),
    Float([u8; 4]),
    Bytes(Vec<u8>),
    Message(Kind, Vec<Field>),
}

pub type Field = (u64, Payload);

/// Parses a well-formed message.
pub fn parse(kind: Kind, mut bytes: &[u8]) -> Vec<Field> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).unwrap();
        let payload = match key & 7 {
            0 => Payload::Number(decode_varint(&mut bytes).unwrap() as i64),
            5 => Payload::Float(bytes.split_off(..4).unwrap().try_into().unwrap()),
            _ => {
                let length = decode_varint(&mut bytes).unwrap() as usize;
                let inner = bytes.split_off(..length).unwrap();
                kind.of_field(key >> 3).map_or_else(
                    || Payload::Bytes(inner.to_vec()),
                    |kind| Payload::Message(kind, parse(kind, inner)),
                )
            }
        };
        fields.push((key >> 3, payload));
    }
    fields
}

pub fn encode(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (number, payload) in fields {
        let (wire_type, prefix, body) = match payload {
            Payload::Number(value) => (0, Some(*value as u64), Vec::new()),
            Payload::Float(value) => (5, None, value.to_vec()),
            Payload::Bytes(body) => (2, Some(body.len() as u64), body.clone()),
            Payload::Message(_, inner) => {
                let body = encode(inner);
                (2, Some(body.len() as u64), body)
            }
        };
        std::iter::once(number << 3 | wire_type)
            .chain(prefix)
            .for_each(|value| encode_varint(value, &mut bytes));
        bytes.extend(body);
    }
    bytes
}

/// Calls `visit` on each message, outermost first.
pub fn visit_messages(
    kind: Kind,
    fields: &mut Vec<Field>,
    visit: &mut dyn FnMut(Kind, &mut Vec<Field>),
) {
    visit(kind, fields);
    for (_, payload) in fields {
        if let Payload::Message(kind, inner) = payload {
            visit_messages(*kind, inner, visit);
        }
    }
}
