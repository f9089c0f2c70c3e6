//! Receiving values: what a message announces, the tensors as they fill, and the values that they
//! make.

use std::collections::VecDeque;

use prost::bytes::Bytes;
use tindra_ir::{DType, Error, Map, Result, Tensor, Value};

use super::packer::dtype;
use super::proto::{self, value::Kind};
use super::size;

const HIGHEST_RANK: usize = 32;

/// The type and shape of a tensor, and the bytes that it takes.
pub fn layout(tensor: &proto::Tensor) -> Result<(DType, Vec<usize>, usize)> {
    if tensor.shape.len() > HIGHEST_RANK {
        return Err(Error::TooLarge(format!(
            "rank {} exceeds the highest, {HIGHEST_RANK}",
            tensor.shape.len()
        )));
    }
    let dtype = dtype(tensor.element_type)?;
    let shape: Vec<usize> = tensor.shape.iter().copied().map(size).collect();
    let bytes = dtype.bytes_for(&shape);
    let bytes = bytes.ok_or_else(|| {
        Error::TooLarge(format!("a tensor of type {dtype}{shape:?} is too large"))
    })?;
    match dtype {
        DType::String => Ok((dtype, shape, bytes.max(size(tensor.string_bytes)))),
        _ => Ok((dtype, shape, bytes)),
    }
}

/// The tensors that a message announces. They are checked and added up before any memory is taken
/// for them.
#[derive(Default)]
pub struct Manifest {
    /// Each tensor's type, shape and length, and its bytes if they came inside the message.
    entries: Vec<(DType, Vec<usize>, usize, Bytes)>,
    bytes: usize,
}

impl Manifest {
    pub fn of(values: &mut [proto::Value]) -> Result<Self> {
        let mut manifest = Self::default();
        for value in values {
            match &mut value.kind {
                Some(Kind::Tensor(tensor)) => manifest.add(tensor)?,
                Some(Kind::Sequence(list)) => {
                    for tensor in &mut list.tensors {
                        manifest.add(tensor)?;
                    }
                }
                Some(Kind::Map(map)) => {
                    for tensor in [&mut map.keys, &mut map.values] {
                        manifest.add(tensor.get_or_insert_default())?;
                    }
                }
                _ => {}
            }
        }
        Ok(manifest)
    }

    /// Takes the tensor's data, which would otherwise keep the whole message's buffer alive.
    pub fn add(&mut self, tensor: &mut proto::Tensor) -> Result<()> {
        let (dtype, shape, needed) = layout(tensor)?;
        // A tensor comes whole inside its message, or wholly in chunks.
        let given = tensor.data.len();
        if given != 0 && given != needed {
            return Err(Error::Invalid(format!(
                "{dtype}{shape:?} needs {needed} bytes, but {given} were given"
            )));
        }
        self.bytes = self.bytes.saturating_add(needed);
        self.entries
            .push((dtype, shape, needed, std::mem::take(&mut tensor.data)));
        Ok(())
    }

    pub fn tensors(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn allocate(self) -> Result<IncomingTensors> {
        let mut incoming = IncomingTensors::default();
        for (dtype, shape, needed, data) in self.entries {
            if data.len() == needed {
                incoming
                    .tensors
                    .push(Tensor::from_bytes(dtype, &shape, &data)?);
                continue;
            }
            let is_text = dtype == DType::String;
            let tensor = if is_text {
                Tensor::zeros(DType::U8, &[needed])
            } else {
                Tensor::zeros(dtype, &shape)
            };
            incoming
                .missing
                .push_back((incoming.tensors.len(), is_text.then_some(shape)));
            incoming.tensors.push(tensor?);
        }
        Ok(incoming)
    }
}

/// The tensors of one message, some of which may still be arriving.
#[derive(Default)]
pub struct IncomingTensors {
    tensors: Vec<Tensor>,
    /// The indices of the tensors that wait for chunks, in the order in which those come. Strings
    /// are plain bytes until they are whole, and so have their shape here.
    missing: VecDeque<(usize, Option<Vec<usize>>)>,
    /// How much of the first missing tensor has come.
    filled: usize,
}

impl IncomingTensors {
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty()
    }

    /// Appends a chunk to the first tensor that is not whole. No chunk spans two tensors.
    pub fn fill(&mut self, chunk: &[u8]) -> Result<()> {
        let overflow = || Error::Invalid("a chunk goes beyond the end of its tensor".into());
        let &(index, _) = self.missing.front().ok_or_else(overflow)?;
        let tensor = &mut self.tensors[index];
        let is_bool = tensor.dtype() == DType::Bool;
        let end = self.filled + chunk.len();
        let target = tensor
            .bytes_mut()?
            .get_mut(self.filled..end)
            .ok_or_else(overflow)?;
        target.copy_from_slice(chunk);
        // A bool must be 0 or 1, whatever was sent.
        if is_bool {
            for byte in target {
                *byte = u8::from(*byte != 0);
            }
        }
        self.filled = end;
        if end == tensor.bytes().len() {
            self.filled = 0;
            if let Some((_, Some(shape))) = self.missing.pop_front() {
                *tensor = Tensor::from_bytes(DType::String, &shape, tensor.bytes())?;
            }
        }
        Ok(())
    }

    pub fn unpack(self) -> Unpacker {
        Unpacker(self.tensors.into_iter())
    }
}

/// Gives a message's tensors back in the order of its manifest.
pub struct Unpacker(std::vec::IntoIter<Tensor>);

impl Unpacker {
    /// A value that was sent, rather than kept.
    pub fn value(&mut self, value: &proto::Value) -> Result<Value> {
        match &value.kind {
            Some(Kind::Tensor(_)) => Ok(self.next().map_or(Value::None, Value::from)),
            Some(Kind::Sequence(list)) => {
                let dtype = dtype(list.element_type)?;
                let tensors: Vec<_> = self.take(list.tensors.len()).collect();
                match tensors.iter().find(|tensor| tensor.dtype() != dtype) {
                    Some(odd) => Err(Error::Invalid(format!(
                        "a sequence of {dtype} holds a tensor of {}",
                        odd.dtype()
                    ))),
                    None => Ok(Value::Sequence(dtype, tensors.into())),
                }
            }
            Some(Kind::Map(_)) => match (self.next(), self.next()) {
                (Some(keys), Some(values)) => Ok(Map::new(keys, values)?.into()),
                _ => Err(Error::Invalid("a map lacks its keys or values".into())),
            },
            Some(Kind::Absent(_)) => Ok(Value::None),
            Some(Kind::Kept(_)) | None => Err(Error::Invalid(
                "expected a tensor, a sequence or `absent`".into(),
            )),
        }
    }
}

impl Iterator for Unpacker {
    type Item = Tensor;

    fn next(&mut self) -> Option<Tensor> {
        self.0.next()
    }
}
