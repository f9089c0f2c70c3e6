//! The bytes of a model. The framing around the weights is written by hand, so that they pass
//! through a small buffer and are never part of a message in memory.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tindra_ir::Constant;

use super::{Export, types};
use crate::error::{Error, Result};
use crate::proto::{EXTERNAL, Entry, GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD, TensorProto};

/// Other readers refuse a message of 2 GiB, and some a little less.
pub const LARGEST_PROTOBUF: u64 = (2 << 30) - (1 << 20);
const CHUNK: usize = 1 << 20;

/// Takes the next bytes of a file.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub fn entry(key: &str, value: &str) -> Entry {
    Entry {
        key: key.into(),
        value: value.into(),
    }
}

/// The start of a field that has so many bytes.
fn open_field(number: u32, length: u64, bytes: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(length, bytes);
}

pub fn copy(weight: &Constant, sink: Sink<'_>) -> Result<()> {
    if let Some(tensor) = weight.in_memory() {
        return sink(tensor.bytes());
    }
    let length = weight.byte_length();
    let mut buffer = vec![0; CHUNK.min(length)];
    for start in (0..length).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(length - start)];
        weight.read(start, chunk)?;
        sink(chunk)?;
    }
    Ok(())
}

/// A model that holds its weights: `start`, and then each weight after its own framing.
pub struct SelfContainedModel<'a> {
    start: Vec<u8>,
    weights: Vec<(Vec<u8>, &'a Constant)>,
    pub length: u64,
}

impl SelfContainedModel<'_> {
    pub fn write(&self, sink: Sink<'_>) -> Result<()> {
        sink(&self.start)?;
        for (framing, weight) in &self.weights {
            sink(framing)?;
            copy(weight, sink)?;
        }
        Ok(())
    }
}

impl Export {
    /// The model without its [weights](Self::weights). Each is external data whose location is its
    /// index, which is how [`ModelFile::with_weights`](crate::ModelFile::with_weights) finds it
    /// again.
    pub fn protobuf(&self) -> Vec<u8> {
        self.with_external_data(|index| (index.to_string(), 0))
    }

    /// The model with its weights, as one protobuf.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if it takes about 2 GiB or more. It also fails if a weight cannot be
    /// read.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let whole = self.whole();
        check_length(
            whole.length,
            "save it to a file, which puts the weights beside it",
        )?;
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(whole.length as usize);
        reserved.map_err(|_| Error::TooLarge(format!("cannot allocate {} bytes", whole.length)))?;
        whole.write(&mut |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// The model up to its weights' fields, which take so many bytes.
    fn start(&self, following: u64) -> Vec<u8> {
        let mut bytes = self.header.clone();
        open_field(
            GRAPH_FIELD,
            following.saturating_add(self.graph.len() as u64),
            &mut bytes,
        );
        bytes.extend(&self.graph);
        bytes
    }

    /// `place` gives the location and the offset of the weight with that index.
    pub(super) fn with_external_data(&self, place: impl Fn(usize) -> (String, u64)) -> Vec<u8> {
        let mut fields = Vec::new();
        for (index, (name, weight)) in self.weight_names.iter().zip(&self.weights).enumerate() {
            let (location, offset) = place(index);
            let external_data = vec![
                entry("location", &location),
                entry("offset", &offset.to_string()),
                entry("length", &weight.byte_length().to_string()),
            ];
            let tensor = TensorProto {
                external_data,
                data_location: EXTERNAL,
                ..types::tensor(name, weight)
            };
            prost::encoding::message::encode(INITIALIZER_FIELD, &tensor, &mut fields);
        }
        [self.start(fields.len() as u64), fields].concat()
    }

    pub(super) fn whole(&self) -> SelfContainedModel<'_> {
        let mut weights = Vec::new();
        let mut following = 0u64;
        for (name, weight) in self.weight_names.iter().zip(&self.weights) {
            // The weight's bytes are the last field of its tensor, so all else can go before them.
            let length = weight.byte_length() as u64;
            let mut tensor = types::tensor(name, weight).encode_to_vec();
            open_field(RAW_DATA_FIELD, length, &mut tensor);
            let mut framing = Vec::new();
            open_field(
                INITIALIZER_FIELD,
                tensor.len() as u64 + length,
                &mut framing,
            );
            framing.extend(tensor);
            following = following.saturating_add(framing.len() as u64 + length);
            weights.push((framing, weight));
        }
        let start = self.start(following);
        SelfContainedModel {
            length: following.saturating_add(start.len() as u64),
            start,
            weights,
        }
    }
}

pub fn check_length(length: u64, advice: &str) -> Result<()> {
    if length > LARGEST_PROTOBUF {
        return Err(Error::TooLarge(format!(
            "the model takes {length} bytes, more than a protobuf holds; {advice}"
        )));
    }
    Ok(())
}
