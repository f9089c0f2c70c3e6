//! A model as a client sent it.
//!
//! A backend copies each weight as it packs it. If the device has no room for both copies of one,
//! the model moves to temporary files, from which the backend reads a piece at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, PoisonError};

use tempfile::NamedTempFile;
use tindra_ir::{ByteSource, Constant, Tensor};
use tindra_onnx::{ModelFile, ModelLimits};

use crate::wire::Unpacker;
use crate::wire::proto::Failure;

pub struct Upload {
    protobuf: Protobuf,
    pub weights: Vec<Constant>,
    /// The most memory that decoding and importing take for what the protobuf lists.
    pub decoding_bytes: usize,
}

enum Protobuf {
    InMemory(SharedBytes),
    Spooled(NamedTempFile),
}

#[derive(Clone)]
struct SharedBytes(Tensor);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Upload {
    /// `tensors` are the protobuf and then the weights.
    pub fn new(mut tensors: Unpacker) -> Self {
        let protobuf = tensors
            .next()
            .unwrap_or_else(|| Tensor::vector(Vec::<u8>::new()));
        Self {
            decoding_bytes: ModelFile::decoding_bytes(protobuf.bytes()),
            protobuf: Protobuf::InMemory(SharedBytes(protobuf)),
            weights: tensors.map(Constant::from).collect(),
        }
    }

    /// The length of the protobuf, if it is in memory.
    pub fn protobuf_bytes(&self) -> usize {
        match &self.protobuf {
            Protobuf::InMemory(bytes) => bytes.as_ref().len(),
            Protobuf::Spooled(_) => 0,
        }
    }

    pub fn decode(&self, limits: &ModelLimits) -> Result<ModelFile, Failure> {
        let file = match &self.protobuf {
            Protobuf::InMemory(bytes) => ModelFile::from_bytes(bytes.clone(), limits)?,
            Protobuf::Spooled(file) => ModelFile::open(file.path(), limits)?,
        };
        // With these, no location that the model states is taken for a path.
        Ok(file.with_weights(self.weights.clone()))
    }

    /// Moves everything to files that only this user can read, and that go with their last reader.
    pub fn spool(&mut self) -> io::Result<()> {
        if let Protobuf::InMemory(bytes) = &self.protobuf {
            let mut file = NamedTempFile::new()?;
            file.write_all(bytes.as_ref())?;
            self.protobuf = Protobuf::Spooled(file);
        }

        let spool = Arc::new(Spool(Mutex::new(tempfile::tempfile()?)));
        let mut offset = 0;
        for weight in &mut self.weights {
            let Some(tensor) = weight.in_memory() else {
                continue;
            };
            spool.with_file(|file| file.write_all(tensor.bytes()))?;
            let spooled = Constant::deferred(weight.dtype(), weight.shape(), spool.clone(), offset);
            offset += weight.byte_length() as u64;
            *weight = spooled.map_err(io::Error::other)?;
        }
        Ok(())
    }
}

/// Weights, one after another.
struct Spool(Mutex<File>);

impl Spool {
    fn with_file(&self, access: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        access(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl ByteSource for Spool {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.with_file(|file| {
            file.seek(SeekFrom::Start(offset))?;
            file.read_exact(into)
        })
    }
}
