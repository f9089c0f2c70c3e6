//! Writes ONNX's protobuf field by field, so that a test can also write what no exporter would.

use tindra::{DType, Tensor};

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

pub fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn message() -> Message {
    Message::default()
}

impl Message {
    fn field(mut self, number: u64, wire_type: u64, payload: &[u8]) -> Self {
        self.0.extend(varint(number << 3 | wire_type));
        self.0.extend(payload);
        self
    }

    pub fn int(self, number: u64, value: i64) -> Self {
        self.field(number, 0, &varint(value as u64))
    }

    pub fn ints(self, number: u64, values: &[i64]) -> Self {
        values
            .iter()
            .fold(self, |message, &value| message.int(number, value))
    }

    pub fn float(self, number: u64, value: f32) -> Self {
        self.field(number, 5, &value.to_le_bytes())
    }

    pub fn bytes(self, number: u64, value: impl AsRef<[u8]>) -> Self {
        self.field(
            number,
            2,
            &[&varint(value.as_ref().len() as u64), value.as_ref()].concat(),
        )
    }

    /// Adds an attribute to a node, which `value` fills in. `kind` is its `AttributeType`.
    pub fn attribute(self, name: &str, kind: i64, value: impl FnOnce(Self) -> Self) -> Self {
        self.bytes(5, value(message().bytes(1, name).int(20, kind)))
    }

    /// Adds a graph to a node.
    pub fn nested(self, name: &str, graph: Self) -> Self {
        self.attribute(name, 5, |attribute| attribute.bytes(6, graph))
    }

    /// Adds an input to a graph. Each size is a number, a name, or `_` for neither.
    pub fn input(self, name: &str, dtype: DType, shape: &str) -> Self {
        self.bytes(11, port(name, dtype, shape))
    }

    /// Adds untyped ports to a graph: inputs are field 11, and outputs field 12.
    pub fn ports(self, number: u64, names: &str) -> Self {
        names.split_whitespace().fold(self, |graph, name| {
            graph.bytes(number, message().bytes(1, name))
        })
    }

    pub fn outputs(self, names: &str) -> Self {
        self.ports(12, names)
    }

    pub fn initializer(self, name: &str, tensor: &Tensor) -> Self {
        self.bytes(5, stored(name, tensor))
    }

    /// Adds nodes to a graph, separated by semicolons; see [`node`].
    pub fn nodes(self, text: &str) -> Self {
        text.split(';')
            .fold(self, |graph, text| graph.node(node(text)))
    }

    pub fn node(self, node: Self) -> Self {
        self.bytes(1, node)
    }

    /// The model that holds this graph.
    pub fn model(self, opset: i64) -> Self {
        message()
            .int(1, 10)
            .bytes(8, message().int(2, opset))
            .bytes(7, self)
    }
}

/// ONNX's number for an element type.
pub fn code(dtype: DType) -> i64 {
    use DType::*;
    let codes = [
        (F32, 1),
        (U8, 2),
        (I8, 3),
        (I16, 5),
        (I32, 6),
        (I64, 7),
        (Bool, 9),
        (F16, 10),
        (F8E4M3FN, 17),
    ];
    codes
        .into_iter()
        .find(|(known, _)| *known == dtype)
        .unwrap()
        .1
}

pub fn port(name: &str, dtype: DType, shape: &str) -> Message {
    let dim = |size: &str| match size.parse() {
        Ok(size) => message().int(1, size),
        Err(_) if size == "_" => message(),
        Err(_) => message().bytes(2, size),
    };
    let shape = shape
        .split(',')
        .filter(|size| !size.is_empty())
        .fold(message(), |shape, size| shape.bytes(1, dim(size)));
    message().bytes(1, name).bytes(
        2,
        message().bytes(1, message().int(1, code(dtype)).bytes(2, shape)),
    )
}

/// A tensor without its elements.
pub fn header(name: &str, dtype: DType, shape: &[i64]) -> Message {
    message().bytes(8, name).int(2, code(dtype)).ints(1, shape)
}

pub fn stored(name: &str, tensor: &Tensor) -> Message {
    header(
        name,
        tensor.dtype(),
        &tensor
            .shape()
            .iter()
            .map(|&size| size as i64)
            .collect::<Vec<_>>(),
    )
    .bytes(9, tensor.bytes())
}

/// A tensor of floats in another file.
pub fn external(name: &str, length: i64, entries: &[(&str, &str)]) -> Message {
    let entry = |tensor: Message, (key, value): &(&str, &str)| {
        tensor.bytes(13, message().bytes(1, key).bytes(2, value))
    };
    entries
        .iter()
        .fold(header(name, DType::F32, &[length]).int(14, 1), entry)
}

/// A node from `outputs = domain:Operator inputs name=value`, where `_` is an absent name. A value
/// is an integer, a float, `[integers]`, `@reference` to a float, or else text.
pub fn node(text: &str) -> Message {
    let (outputs, rest) = text.split_once(" = ").unwrap();
    let name = |word: &str| {
        if word == "_" {
            String::new()
        } else {
            word.to_owned()
        }
    };
    let mut words = rest.split_whitespace();
    let operator = words.next().unwrap();
    let (domain, operator) = operator.split_once(':').unwrap_or(("", operator));
    let node = outputs
        .split_whitespace()
        .fold(message(), |node, word| node.bytes(2, name(word)));
    words.fold(node.bytes(4, operator).bytes(7, domain), |node, word| {
        let Some((key, value)) = word.split_once('=') else {
            return node.bytes(1, name(word));
        };
        if let Ok(int) = value.parse() {
            node.attribute(key, 2, |a| a.int(3, int))
        } else if let Ok(float) = value.parse() {
            node.attribute(key, 1, |a| a.float(2, float))
        } else if let Some(list) = value.strip_prefix('[') {
            let ints: Vec<i64> = list
                .trim_end_matches(']')
                .split(',')
                .map(|int| int.parse().unwrap())
                .collect();
            node.attribute(key, 7, |a| a.ints(8, &ints))
        } else if let Some(reference) = value.strip_prefix('@') {
            node.attribute(key, 1, |a| a.bytes(21, reference))
        } else {
            node.attribute(key, 3, |a| a.bytes(4, value))
        }
    })
}

/// A function from `x` to `y` in the domain `local`.
pub fn function(name: &str, nodes: &str) -> Message {
    let function = message()
        .bytes(1, name)
        .bytes(10, "local")
        .bytes(4, "x")
        .bytes(5, "y");
    nodes
        .split(';')
        .fold(function, |function, text| function.bytes(7, node(text)))
}
