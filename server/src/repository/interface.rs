//! A model's inputs and outputs as clients see them: its own, amended by its configuration.

use std::path::Path;

use tindra::ir::{Port, Type};
use tindra::{DType, Model, Tensor};

use super::config::read_text;
use super::layout::inside;
use crate::failure::{Answer, require};
use crate::oip::datatype;
use crate::proto::{DataType, ModelConfig, Reshape};

const LARGEST_LABELS: u64 = 64 << 20;
/// A size that may be any.
pub(crate) const ANY: i64 = -1;

pub(crate) struct ServedPort {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    /// With the batch's axis. `None` if not even the rank is known.
    pub(crate) dims: Option<Vec<i64>>,
    /// Whether `dims` come from a configuration. Otherwise the host checks shapes.
    is_configured: bool,
    /// The dims inside the model, if they differ.
    model_dims: Option<Vec<i64>>,
    pub(crate) labels: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Interface {
    pub(crate) inputs: Vec<ServedPort>,
    pub(crate) outputs: Vec<ServedPort>,
    /// The configured `max_batch_size`. If it is 0, tensors have no axis for a batch.
    pub(crate) most_rows: usize,
}

/// What a configuration says of an input or an output.
struct Declared<'a> {
    data_type: DataType,
    dims: &'a [i64],
    reshape: Option<&'a Reshape>,
}

fn fits(dims: &[i64], sizes: &[i64]) -> bool {
    let agrees = |(&a, &b): (&i64, &i64)| a == b || a == ANY || b == ANY;
    dims.len() == sizes.len() && dims.iter().zip(sizes).all(agrees)
}

impl Interface {
    pub(super) fn new(model: &Model, config: &ModelConfig, folder: &Path) -> Result<Self, String> {
        let most_rows = config.max_batch_size as usize;
        let find = |ports: &[Port], name: &str, side| {
            let port = ports.iter().find(|port| port.name() == name);
            let missing = || format!("the configuration's {side} {name:?} is not in the model");
            ServedPort::new(port.ok_or_else(missing)?, most_rows)
        };

        let own_inputs = model.inputs().iter();
        let inputs = own_inputs.map(|port| ServedPort::new(port, most_rows));
        let mut inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        for input in &config.input {
            // An input that has a default goes to the model as it comes.
            if model.inputs_with_defaults().any(|name| name == input.name) {
                continue;
            }
            let port = find(model.inputs(), &input.name, "input")?;
            if input.optional {
                return Err(format!(
                    "input {:?} is optional, but has no default",
                    port.name
                ));
            }
            let declared = Declared {
                data_type: input.data_type(),
                dims: &input.dims,
                reshape: input.reshape.as_ref(),
            };
            if let Some(place) = inputs.iter_mut().find(|own| own.name == port.name) {
                *place = port.configured(&declared, most_rows)?;
            }
        }

        // A configuration that lists outputs hides the others.
        let mut outputs = Vec::new();
        if config.output.is_empty() {
            for port in model.outputs() {
                outputs.push(ServedPort::new(port, most_rows)?);
            }
        }
        for output in &config.output {
            let declared = Declared {
                data_type: output.data_type(),
                dims: &output.dims,
                reshape: output.reshape.as_ref(),
            };
            let port = find(model.outputs(), &output.name, "output")?;
            let mut port = port.configured(&declared, most_rows)?;
            if !output.label_filename.is_empty() {
                let path = inside(folder, "label_filename", &output.label_filename)?;
                let text = read_text(&path, LARGEST_LABELS)?;
                let text = text.ok_or_else(|| format!("{path:?} does not exist"))?;
                port.labels = text.lines().map(str::to_owned).collect();
            }
            outputs.push(port);
        }
        Ok(Self {
            inputs,
            outputs,
            most_rows,
        })
    }

    /// Checks an input against the configuration, and gives it the model's shape.
    pub(crate) fn take_input(&self, name: &str, tensor: Tensor) -> Answer<Tensor> {
        let rows = tensor.shape().first().copied().unwrap_or(0);
        require!(
            self.most_rows == 0 || rows <= self.most_rows,
            "input {name:?} has {rows} rows, but the model's max_batch_size is {}",
            self.most_rows
        );
        let is_declared = |port: &&ServedPort| port.is_configured && port.name == name;
        match self.inputs.iter().find(is_declared) {
            Some(ServedPort {
                dims: Some(dims),
                model_dims,
                ..
            }) => {
                let shape = tensor.shape();
                require!(
                    fits(dims, &signed(shape)),
                    "input {name:?} has shape {shape:?}, but the model takes {dims:?}"
                );
                reshape(tensor, dims, model_dims.as_deref().unwrap_or(dims))
            }
            _ => Ok(tensor),
        }
    }
}

pub(crate) fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// The sizes that `from` leaves open fill those that `to` does, in order.
fn reshape(tensor: Tensor, from: &[i64], to: &[i64]) -> Answer<Tensor> {
    let sizes = from.iter().zip(tensor.shape());
    let mut open = sizes.filter(|(dim, _)| **dim == ANY).map(|(_, &size)| size);
    let size = |&dim: &i64| usize::try_from(dim).ok().or_else(|| open.next());
    let shape: Vec<usize> = to.iter().filter_map(size).collect();
    Ok(tensor.reshape(&shape)?)
}

impl ServedPort {
    fn new(port: &Port, most_rows: usize) -> Result<Self, String> {
        let (name, ty) = (port.name(), port.ty());
        // A classifier's list of maps is served as the matrix of their values.
        let is_maps = matches!(ty, Type::Maps(..));
        if (ty.tensor().is_err() && !is_maps) || datatype::name(ty.dtype()).is_none() {
            return Err(format!("{name:?} has type {ty}, which the protocol lacks"));
        }
        let dim = |dim: &tindra::ir::Dim| dim.fixed().unwrap_or(ANY);
        let dims: Option<Vec<i64>> = ty.shape().map(|shape| shape.iter().map(dim).collect());
        let dims = if is_maps { Some(vec![ANY; 2]) } else { dims };
        let has_rows = |dims: &Vec<i64>| dims.first() == Some(&ANY);
        let is_single = most_rows == 1 && dims.as_ref().is_some_and(|x| x.first() == Some(&1));
        if most_rows > 0 && !is_single && !dims.as_ref().is_none_or(has_rows) {
            return Err(format!(
                "max_batch_size is {most_rows}, but {name:?} has type {ty}, with no axis for that"
            ));
        }
        Ok(Self {
            name: name.to_owned(),
            dtype: ty.dtype(),
            dims,
            is_configured: false,
            model_dims: None,
            labels: Vec::new(),
        })
    }

    fn configured(mut self, declared: &Declared<'_>, most_rows: usize) -> Result<Self, String> {
        let name = &self.name;
        let own_type = datatype::config_type(self.dtype);
        if ![DataType::TypeInvalid, own_type].contains(&declared.data_type) {
            return Err(format!(
                "the configuration gives {name:?} the data_type {}, but the model has {}",
                declared.data_type.as_str_name(),
                own_type.as_str_name()
            ));
        }
        if declared.dims.is_empty() {
            return Ok(self);
        }

        let batch: &[i64] = if most_rows > 0 { &[ANY] } else { &[] };
        let dims = [batch, declared.dims].concat();
        let model_dims = declared.reshape.map(|x| [batch, &x.shape].concat());
        let inner = model_dims.as_ref().unwrap_or(&dims);
        if let Some(own) = self.dims.as_ref().filter(|own| !fits(own, inner)) {
            return Err(format!(
                "the configuration gives {name:?} the shape {inner:?}, but the model has {own:?}"
            ));
        }
        // The number of open sizes, and the product of the others.
        let measure = |dims: &[i64]| {
            let fixed = dims.iter().filter(|&&dim| dim != ANY);
            let sizes = fixed.clone().map(|&dim| u64::try_from(dim).ok());
            let product = sizes.reduce(|a, b| a?.checked_mul(b?)).unwrap_or(Some(1));
            product.map(|product| (dims.len() - fixed.count(), product))
        };
        if measure(&dims).is_none() || measure(&dims) != measure(inner) {
            return Err(format!("{name:?} cannot have dims {dims:?} for {inner:?}"));
        }
        self.dims = Some(dims);
        self.model_dims = model_dims;
        self.is_configured = true;
        Ok(self)
    }

    /// Gives an output the shape that clients expect.
    pub(crate) fn give_output(&self, tensor: Tensor) -> Answer<Tensor> {
        match (&self.model_dims, &self.dims) {
            (Some(model_dims), Some(dims)) => reshape(tensor, model_dims, dims),
            _ => Ok(tensor),
        }
    }
}
