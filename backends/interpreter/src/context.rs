use tindra_backend::{Error, Result, Run};
use tindra_ir::{DType, Tensor};

/// The limits under which one node is evaluated.
#[derive(Clone, Copy)]
pub struct NodeContext<'a> {
    pub largest_tensor: usize,
    pub run: Run<'a>,
}

impl NodeContext<'_> {
    /// Lets a long loop be stopped.
    pub fn checkpoint(&self) -> Result<()> {
        self.run.parallel().checkpoint()
    }

    /// A zeroed result, if it is within the limits.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let bytes = dtype
            .bytes_for(shape)
            .ok_or_else(|| too_large(format!("{dtype}{shape:?} is too large")))?;
        self.check_size(bytes, format_args!("a result of type {dtype}{shape:?}"))?;
        Ok(Tensor::zeros(dtype, shape)?)
    }

    /// Whether one value may take so many bytes.
    pub fn check_size(&self, bytes: usize, what: impl std::fmt::Display) -> Result<()> {
        let largest = self.largest_tensor;
        if bytes > largest {
            return Err(too_large(format!(
                "{what} exceeds the limit of {largest} bytes"
            )));
        }
        self.check_memory(bytes)
    }

    pub fn check_memory(&self, needed: usize) -> Result<()> {
        let limit = self.run.memory_limit();
        if needed > limit {
            Err(Error::out_of_memory(needed, limit))
        } else {
            Ok(())
        }
    }
}

fn too_large(message: String) -> Error {
    tindra_ir::Error::TooLarge(message).into()
}

/// Collects working memory whose size comes from a model: memory that cannot be had is an error,
/// not an abort.
pub fn scratch<T>(length: usize, element: impl FnMut(usize) -> T) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements
        .try_reserve_exact(length)
        .map_err(|_| too_large(format!("cannot allocate {length} working elements")))?;
    elements.extend((0..length).map(element));
    Ok(elements)
}
