//! Describing values for sending.

use std::collections::VecDeque;
use std::ops::Range;

use prost::bytes::Bytes;
use tindra_ir::{Constant, DType, Error, Result, Tensor, Value};

use super::MOST_INLINE;
use super::proto::{self, ElementType, value::Kind};

/// Describes the tensors of one message, in order, and sets aside those that must follow it in
/// chunks.
#[derive(Default)]
pub struct Packer {
    /// How many bytes of tensors the message itself carries so far.
    inline: usize,
    pub(super) chunked: VecDeque<Constant>,
}

impl Packer {
    pub fn value(&mut self, value: &Value) -> Result<proto::Value> {
        let kind = match value {
            Value::Tensor(tensor) => Kind::Tensor(self.tensor(tensor)),
            Value::Sequence(dtype, tensors) => Kind::Sequence(proto::Sequence {
                element_type: element_type(*dtype),
                tensors: tensors.iter().map(|tensor| self.tensor(tensor)).collect(),
            }),
            Value::Map(map) => Kind::Map(proto::Map {
                keys: Some(self.tensor(map.keys())),
                values: Some(self.tensor(map.values())),
            }),
            Value::None => Kind::Absent(proto::Empty {}),
            _ => {
                return Err(Error::Invalid(
                    "this kind of value cannot be sent to or from a worker".into(),
                ));
            }
        };
        Ok(proto::Value { kind: Some(kind) })
    }

    /// Describes a tensor, with its bytes if the message still has room for them.
    pub fn tensor(&mut self, tensor: &Tensor) -> proto::Tensor {
        if self.inline + tensor.bytes().len() > MOST_INLINE {
            return self.weight(&tensor.clone().into());
        }
        self.inline += tensor.bytes().len();
        let data = Bytes::from_owner(BytesOf(tensor.clone()));
        proto::Tensor {
            data,
            ..proto::Tensor::of_length(tensor.dtype(), tensor.shape(), tensor.bytes().len())
        }
    }

    /// Describes a tensor whose bytes follow in chunks. None is read before its turn to be sent.
    pub fn weight(&mut self, weight: &Constant) -> proto::Tensor {
        if weight.byte_length() > 0 {
            self.chunked.push_back(weight.clone());
        }
        proto::Tensor::of_length(weight.dtype(), weight.shape(), weight.byte_length())
    }
}

impl proto::Tensor {
    /// A description without data.
    pub fn outline(dtype: DType, shape: &[usize]) -> Self {
        let shape = shape.iter().map(|&size| size as u64).collect();
        Self {
            element_type: element_type(dtype),
            shape,
            data: Bytes::new(),
            string_bytes: 0,
        }
    }

    /// As [`Self::outline`], for elements that may be strings.
    fn of_length(dtype: DType, shape: &[usize], bytes: usize) -> Self {
        let string_bytes = if dtype == DType::String {
            bytes as u64
        } else {
            0
        };
        Self {
            string_bytes,
            ..Self::outline(dtype, shape)
        }
    }
}

impl proto::Value {
    pub fn kept(handle: u64, bytes: usize) -> Self {
        Self {
            kind: Some(Kind::Kept(proto::Kept {
                handle,
                bytes: bytes as u64,
            })),
        }
    }
}

/// Lets [`Bytes`] share a tensor's memory without a copy.
struct BytesOf(Tensor);

impl AsRef<[u8]> for BytesOf {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// Some of a constant's bytes, which are copied only if they are in a file.
pub(super) fn read(constant: &Constant, range: Range<usize>) -> Result<Bytes> {
    if let Some(tensor) = constant.in_memory() {
        return Ok(Bytes::from_owner(BytesOf(tensor.clone())).slice(range));
    }
    let mut bytes = vec![0; range.len()];
    constant.read(range.start, &mut bytes)?;
    Ok(bytes.into())
}

/// Defines both conversions from pairs of a `DType` and its name in the protocol.
macro_rules! element_types {
    ($($dtype:ident $wire:ident,)*) => {
        fn element_type(dtype: DType) -> i32 {
            match dtype {
                $(DType::$dtype => ElementType::$wire.into(),)*
                _ => ElementType::Unspecified.into(),
            }
        }

        pub(super) fn dtype(number: i32) -> Result<DType> {
            match ElementType::try_from(number) {
                $(Ok(ElementType::$wire) => Ok(DType::$dtype),)*
                _ => Err(Error::Invalid(format!("{number} is no element type"))),
            }
        }
    };
}

element_types! {
    F32 F32, F64 F64, F16 F16, BF16 Bf16,
    F8E4M3FN F8e4m3fn, F8E4M3FNUZ F8e4m3fnuz, F8E5M2 F8e5m2, F8E5M2FNUZ F8e5m2fnuz,
    F8E8M0 F8e8m0, F4E2M1 F4e2m1,
    I64 I64, I32 I32, I16 I16, I8 I8, I4 I4, I2 I2,
    U64 U64, U32 U32, U16 U16, U8 U8, U4 U4, U2 U2,
    Bool Bool, String String,
}

#[test]
fn every_element_type_has_a_number() {
    assert!(
        DType::ALL
            .iter()
            .all(|&each| dtype(element_type(each)) == Ok(each))
    );
}
