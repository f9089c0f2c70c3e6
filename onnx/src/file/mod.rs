//! A model's file: its structure decoded, its weights left where they are.

mod contents;
mod decoding_memory;
mod external;
mod messages;
mod recognise;
mod skim;
mod source;
mod tensor;

use std::path::Path;
use std::{fmt, io, sync::Arc};

use external::ExternalData;
use prost::Message;
use source::Source;
pub(crate) use tensor::{TensorStore, element_code, element_type, strings};
use tindra_ir::{Constant, Graph};

use crate::error::{Error, Result};
use crate::proto::{GraphProto, ModelProto};
use crate::{ImportOptions, Metadata, ModelLimits};

/// An ONNX model that has been opened, and can be imported any number of times. Clones are cheap.
///
/// It keeps its files open, and so do the graphs imported from it until their constants are read. A
/// file that is replaced meanwhile does no harm; reading from one that was overwritten in place is
/// an error. Once the process has 64 such files open, further ones are opened anew for each read,
/// which is an error if they have been replaced too.
#[derive(Clone)]
pub struct ModelFile {
    pub(crate) proto: Arc<ModelProto>,
    pub(crate) storage: TensorStore,
    metadata: Arc<Metadata>,
}

impl ModelFile {
    /// Opens a file. External data is sought beside `path`, even if that is a symbolic link.
    ///
    /// # Errors
    ///
    /// If `path` is no regular file that can be read, and as [`Self::from_bytes`]. External data is
    /// not opened yet.
    pub fn open(path: impl AsRef<Path>, limits: &ModelLimits) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error: io::Error| Error::read(path, &error);
        let source = Source::open(path, true).map_err(unreadable)?;
        let external = ExternalData::beside(path).map_err(unreadable)?;
        Self::read(source, external, limits)
    }

    /// Takes a model in memory, such as a `Vec<u8>` or what `include_bytes!` gives. It needs no
    /// alignment.
    ///
    /// # Errors
    ///
    /// [`Error::NotOnnx`] if it is damaged or no model, and [`Error::TooLarge`] if it exceeds the
    /// limits.
    pub fn from_bytes(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        limits: &ModelLimits,
    ) -> Result<Self> {
        Self::read(Source::memory(bytes), ExternalData::nowhere(), limits)
    }

    /// Seeks external data in this directory.
    ///
    /// # Errors
    ///
    /// If the directory cannot be found.
    pub fn with_data_directory(mut self, directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let external = ExternalData::within(directory).map_err(|e| Error::read(directory, &e))?;
        self.storage.external = Arc::new(external);
        Ok(self)
    }

    /// Has `resolver` give the whole contents of each external file, once. It is handed the
    /// location that the model states, after absolute ones and those with `..` have been refused.
    #[must_use]
    pub fn with_resolver<B: AsRef<[u8]> + Send + Sync + 'static>(
        mut self,
        resolver: impl Fn(&str) -> io::Result<B> + Send + Sync + 'static,
    ) -> Self {
        let resolver = Box::new(move |location: &str| resolver(location).map(Source::memory));
        self.storage.external = Arc::new(ExternalData::resolved_by(resolver));
        self
    }

    /// Takes the external data from these constants, and opens no file. This is the way back from
    /// [`Export::protobuf`](crate::Export::protobuf) and
    /// [`Export::weights`](crate::Export::weights): a location is an index, and the constant there
    /// must have the type and shape that the model declares.
    ///
    /// Imported graphs share the handles. Drop this file after the import, so that a backend can
    /// free each weight as it packs it.
    #[must_use]
    pub fn with_weights(mut self, weights: Vec<Constant>) -> Self {
        self.storage.external = Arc::new(ExternalData::among(weights));
        self
    }

    /// The same model, without an open file. Small files are now in memory. Others are opened for
    /// each read, which fails unless they are still the very same.
    #[doc(hidden)]
    #[must_use]
    pub fn closed(&self) -> Self {
        let mut closed = self.clone();
        let mut memory_left = source::KEPT_IN_MEMORY;
        closed.storage.own = self.storage.own.closed(&mut memory_left);
        if let Some(external) = self
            .storage
            .external
            .closed(self.locations(), &mut memory_left)
        {
            closed.storage.external = Arc::new(external);
        }
        closed
    }

    /// Fails if a file that has been read from has changed or is gone.
    #[doc(hidden)]
    pub fn check_unchanged(&self) -> Result<()> {
        self.storage.own.check_unchanged()?;
        self.storage.external.check_unchanged()
    }

    fn read(source: Source, external: ExternalData, limits: &ModelLimits) -> Result<Self> {
        let proto = decode(&source, limits).map_err(|error| {
            // It helps more to say what the file is than where its decoding failed.
            if let Error::NotOnnx(_) = error
                && let Some(kind) = recognise::other_format(&source)
            {
                return Error::NotOnnx(kind.into());
            }
            error
        })?;
        let storage = TensorStore {
            own: source,
            external: Arc::new(external),
            limits: limits.clone(),
        };
        Ok(Self {
            metadata: Arc::new(Metadata::of(&proto)),
            proto: Arc::new(proto),
            storage,
        })
    }

    /// Lowers the model to a graph. Large weights are not read.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for what Tindra lacks, and [`Error::TooLarge`] beyond the limits that
    /// the file was opened with. [`Error::Invalid`] if the model breaks a rule or the options name
    /// what it does not have. It also fails if external data cannot be opened.
    pub fn import(&self, options: &ImportOptions) -> Result<Graph> {
        crate::import::import(self, options)
    }

    /// What the file says about the model.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(crate) fn graph(&self) -> &GraphProto {
        self.proto
            .graph
            .as_ref()
            .expect("checked when the file was read")
    }
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelFile")
            .field("metadata", &self.metadata)
            .finish_non_exhaustive()
    }
}

/// Decodes a model's structure, without its large tensors.
fn decode(source: &Source, limits: &ModelLimits) -> Result<ModelProto> {
    let bytes = skim::skim(source, limits)?;
    let proto = ModelProto::decode(bytes.as_slice()).map_err(|e| Error::NotOnnx(damaged(&e)))?;
    if proto.graph.is_none() {
        return Err(Error::NotOnnx(
            "it holds no graph; it may be cut off, or another kind of protobuf".into(),
        ));
    }
    Ok(proto)
}

fn damaged(error: &prost::DecodeError) -> String {
    // The decoder names every enclosing message, which may be a hundred.
    let text = error.to_string();
    format!(
        "it is damaged ({})",
        text.rsplit(": ").next().unwrap_or_default()
    )
}
