//! A model with the inputs that it is timed on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use tindra::ir::{Dim, Port, Type};
use tindra::{Context, DType, Host, Model, RunOptions, Tensor, Value};

use crate::case::{self, StoredValues};
use crate::numbers::cast;
use crate::options::Options;

/// Its context is reused from one request to the next, as a service would.
#[derive(Clone)]
pub struct Workload {
    model: Model,
    context: Context,
    /// The time that went into the inputs while it was loaded.
    pub preparation: Duration,
}

/// The first inputs of a case; `None` for a model alone.
pub fn read_inputs(path: &Path) -> Result<Option<StoredValues>> {
    if !path.is_dir() {
        return Ok(None);
    }
    let data_sets = case::data_sets(path)?;
    StoredValues::read(&data_sets[0], "input_").map(Some)
}

impl Workload {
    pub fn load(
        path: &Path,
        stored: Option<StoredValues>,
        options: &Options,
        host: &Host,
    ) -> Result<Self> {
        let model_path = if stored.is_some() {
            case::model(path)
        } else {
            path.to_owned()
        };
        let model = options.load(host, &model_path)?;
        let start = Instant::now();
        let random = |port: &Port| {
            let value = random_input(port.ty(), &options.dims)
                .with_context(|| format!("cannot make up input {:?}", port.name()))?;
            Ok((port.name().to_owned(), value))
        };
        let inputs = match stored {
            Some(stored) => stored.into_inputs(&model)?,
            None => model.inputs().iter().map(random).collect::<Result<_>>()?,
        };
        Ok(Self {
            context: inputs.into_iter().collect(),
            model,
            preparation: start.elapsed(),
        })
    }

    pub fn time(&mut self, options: &RunOptions) -> Result<Duration> {
        let start = Instant::now();
        self.model.run_with(&mut self.context, options)?;
        Ok(start.elapsed())
    }
}

/// Floats lie between -1 and 1. Integers are 0 or 1, since they are mostly indices and masks. A
/// free size is 1.
fn random_input(ty: &Type, dims: &[(String, usize)]) -> Result<Value> {
    if let Type::Optional(_) = ty {
        return Ok(Value::None);
    }
    let Some(shape) = ty.shape() else {
        bail!("its type, {ty}, has no shape; time a case instead");
    };
    let given = |dim: &Dim| {
        dims.iter()
            .rfind(|(name, _)| *dim == Dim::symbol(name))
            .map(|&(_, size)| size)
    };
    let shape: Vec<usize> = shape
        .iter()
        .map(|dim| dim.size().or_else(|| given(dim)).unwrap_or(1))
        .collect();
    let mut tensor = Tensor::zeros(DType::F32, &shape)?;
    let mut random = fastrand::Rng::with_seed(0);
    let is_float = ty.dtype().is_float();
    tensor.as_mut_slice()?.fill_with(|| {
        if is_float {
            2.0 * random.f32() - 1.0
        } else {
            f32::from(random.bool())
        }
    });
    if ty.dtype() != DType::F32 {
        tensor = cast(&tensor, ty.dtype())?;
    }
    Ok(tensor.into())
}
