//! How ONNX's messages nest, for the code that walks a protobuf without decoding it.

#[derive(Clone, Copy, PartialEq)]
pub enum MessageKind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    Sparse,
    ValueInfo,
    Type,
    TensorType,
    ElementType,
    Shape,
    /// A message of strings and numbers.
    Flat,
}

/// What a length-delimited field holds.
pub enum Content {
    Message(MessageKind),
    /// Varints, which are decoded to so many bytes each.
    Varints(usize),
    /// A tensor's elements, which stay where they are if they are one long run.
    Elements,
    Bytes,
}

impl MessageKind {
    /// Whether it is a dense tensor, or may hold one.
    pub fn leads_to_weights(self) -> bool {
        matches!(
            self,
            Self::Model
                | Self::Function
                | Self::Graph
                | Self::Node
                | Self::Attribute
                | Self::Tensor
        )
    }

    /// By the field's number in `onnx.proto`.
    pub fn content(self, number: u64) -> Content {
        Content::Message(match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) | (Self::Sparse, 1 | 2) => Self::Tensor,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::Sparse,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) | (Self::Attribute, 14) | (Self::ElementType, 1) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::Type, 4 | 9) => Self::ElementType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 8 | 14) | (Self::Function, 9) | (Self::Tensor, 13) | (Self::Shape, 1) => {
                Self::Flat
            }
            (Self::Tensor, 5) => return Content::Varints(4),
            (Self::Tensor, 1 | 7 | 11) | (Self::Attribute, 8) | (Self::Sparse, 3) => {
                return Content::Varints(8);
            }
            (Self::Tensor, 4 | 9) => return Content::Elements,
            _ => return Content::Bytes,
        })
    }
}
