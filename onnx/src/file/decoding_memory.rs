//! A bound on the memory that a protobuf takes once it is decoded and imported. That can be a
//! hundred times its length: an empty message takes two bytes, and a sparse tensor may be dense at
//! any size.

use prost::encoding::decode_varint;

use super::messages::{Content, MessageKind};
use super::skim::SHORTEST_SKIPPED;
use super::{ModelFile, element_type};

/// The largest decoded message, and its entry in the skimmed copy.
const MESSAGE_BYTES: usize = 320;
/// A string or a number in a list, with the allocator's header.
const ENTRY_BYTES: usize = 48;
/// A tensor's elements are decoded, listed as bytes, and copied into the tensor.
const COPIES: usize = 3;
/// The decoder refuses messages that nest more deeply.
const DEEPEST: usize = 100;

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of a message with their numbers, up to any damage, at which decoding fails too.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u64, Field<'_>)> {
    std::iter::from_fn(move || {
        let key = decode_varint(&mut rest).ok()?;
        let length = match key & 7 {
            0 => return Some((key >> 3, Field::Number(decode_varint(&mut rest).ok()?))),
            1 => 8,
            2 => usize::try_from(decode_varint(&mut rest).ok()?).ok()?,
            // A group is skipped by the decoder. Counting its fields errs on the safe side.
            3 | 4 => 0,
            5 => 4,
            _ => return None,
        };
        let (payload, after) = rest.split_at_checked(length)?;
        rest = after;
        Some((key >> 3, Field::Bytes(payload)))
    })
}

impl ModelFile {
    /// The most memory that decoding and importing a model take for its messages and tensors. Long
    /// runs of elements, which are not copied, and the graph's nodes do not count.
    #[doc(hidden)]
    pub fn decoding_bytes(protobuf: &[u8]) -> usize {
        message_bytes(MessageKind::Model, protobuf, 0, true)
    }
}

/// `is_skimmed` says whether the skimmer walks this message.
fn message_bytes(kind: MessageKind, message: &[u8], depth: usize, is_skimmed: bool) -> usize {
    if depth > DEEPEST {
        return message.len();
    }
    let is_skimmed = is_skimmed && kind != MessageKind::Sparse;
    let is_run =
        |(number, _): &(u64, Field<'_>)| matches!(kind.content(*number), Content::Elements);
    let has_one_run = kind == MessageKind::Tensor && fields(message).filter(is_run).count() == 1;

    let mut total = MESSAGE_BYTES;
    if kind == MessageKind::Sparse {
        total = total.saturating_add(dense_bytes(message));
    }
    for (number, field) in fields(message) {
        let Field::Bytes(payload) = field else {
            total = total.saturating_add(ENTRY_BYTES);
            continue;
        };
        let copied = ENTRY_BYTES.saturating_add(payload.len().saturating_mul(1 + COPIES));
        let is_long = payload.len() as u64 >= SHORTEST_SKIPPED;
        total = total.saturating_add(match kind.content(number) {
            Content::Message(inner) => message_bytes(inner, payload, depth + 1, is_skimmed),
            Content::Varints(width) => {
                let count = payload.iter().filter(|&&byte| byte < 0x80).count();
                count
                    .saturating_mul(width * COPIES)
                    .saturating_add(payload.len())
            }
            Content::Elements if is_skimmed && has_one_run && is_long => ENTRY_BYTES,
            Content::Elements | Content::Bytes => copied,
        });
    }
    total
}

/// What a sparse tensor takes once it is dense.
fn dense_bytes(sparse: &[u8]) -> usize {
    let mut elements = 1u64;
    let mut width = 1;
    for field in fields(sparse) {
        match field {
            (3, Field::Number(size)) => elements = elements.saturating_mul(size),
            (3, Field::Bytes(mut sizes)) => {
                while let Ok(size) = decode_varint(&mut sizes) {
                    elements = elements.saturating_mul(size);
                }
            }
            (1, Field::Bytes(values)) => {
                for field in fields(values) {
                    if let (2, Field::Number(code)) = field {
                        let dtype = element_type(code as i64);
                        width = width.max(dtype.map_or(8, |dtype| dtype.bits().div_ceil(8)));
                    }
                }
            }
            _ => {}
        }
    }
    usize::try_from(elements).map_or(usize::MAX, |elements| elements.saturating_mul(width))
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::proto::{
        AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensor, TensorProto,
    };

    fn bound(graph: GraphProto) -> usize {
        let model = ModelProto {
            graph: Some(graph),
            ..ModelProto::default()
        };
        ModelFile::decoding_bytes(&model.encode_to_vec())
    }

    fn with_initializer(tensor: TensorProto) -> usize {
        bound(GraphProto {
            initializer: vec![tensor],
            ..GraphProto::default()
        })
    }

    #[test]
    fn what_grows_in_decoding_counts_and_what_stays_in_place_does_not() {
        let raw = TensorProto {
            raw_data: Some(vec![0; 1_000_000]),
            ..TensorProto::default()
        };
        assert!(with_initializer(raw) < 2000);
        let listed = TensorProto {
            int64_data: vec![0; 100_000],
            ..TensorProto::default()
        };
        assert!(with_initializer(listed) >= 2_400_000);

        let sparse = SparseTensor {
            values: Some(TensorProto {
                data_type: 1,
                ..TensorProto::default()
            }),
            indices: None,
            dims: vec![1000, 5000],
        };
        let dense = bound(GraphProto {
            sparse_initializer: vec![sparse],
            ..GraphProto::default()
        });
        assert!((20_000_000..20_010_000).contains(&dense));
    }

    #[test]
    fn no_message_is_larger_than_it_counts_as() {
        let sizes = [
            size_of::<AttributeProto>(),
            size_of::<TensorProto>(),
            size_of::<NodeProto>(),
            size_of::<GraphProto>(),
            size_of::<SparseTensor>() / 2,
        ];
        assert!(sizes.iter().all(|&size| size <= MESSAGE_BYTES), "{sizes:?}");
    }
}
