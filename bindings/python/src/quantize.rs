//! Quantizing a model to int8.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PySequence};
use tindra::quantizer::{Failure, QuantizeOptions, Samples};
use tindra::{ModelQuantizer, Tensor};

use crate::arrays::{Memory, to_tensor};
use crate::error::raise;
use crate::process::host;

/// A sequence of dicts, each of which is read only when it is needed.
struct PythonSamples {
    sequence: Py<PySequence>,
    count: usize,
    /// The first exception, which may be Ctrl-C.
    raised: OnceLock<PyErr>,
}

impl PythonSamples {
    fn sample(&self, py: Python<'_>, index: usize) -> PyResult<Vec<(String, Tensor)>> {
        py.check_signals()?;
        let sample = self.sequence.bind(py).get_item(index)?;
        let inputs = sample.cast::<PyDict>()?.copy()?.into_iter();
        inputs
            .map(|(name, array)| Ok((name.extract()?, to_tensor(&array, None, Memory::Copy)?)))
            .collect()
    }
}

impl Samples for PythonSamples {
    fn count(&self) -> usize {
        self.count
    }

    fn read(&self, index: usize) -> Result<Vec<(String, Tensor)>, Failure> {
        Python::attach(|py| self.sample(py, index)).map_err(|error| {
            _ = self.raised.set(error);
            "Python raised an exception".into()
        })
    }
}

/// Writes the model in int8, calibrated on the samples, and gives each output's error.
#[pyfunction]
#[pyo3(signature = (model, samples, out, *, max_error = None))]
pub fn quantize(
    model: PathBuf,
    samples: Bound<'_, PySequence>,
    out: PathBuf,
    max_error: Option<f64>,
) -> PyResult<BTreeMap<String, f64>> {
    let py = samples.py();
    let host = host(py, 0)?;
    let samples = PythonSamples {
        count: samples.len()?,
        sequence: samples.unbind(),
        raised: OnceLock::new(),
    };
    let mut options = QuantizeOptions::new();
    if let Some(max_error) = max_error {
        options = options.with_max_error(max_error);
    }

    let result = py.detach(|| {
        let quantizer = ModelQuantizer::open_on(&host, model)?;
        quantizer.check(&options, &out)?;
        quantizer.quantize(&quantizer.profile(&samples)?, &samples, &options, &out)
    });
    let (report, _bytes) =
        result.map_err(|error| samples.raised.into_inner().unwrap_or_else(|| raise(error)))?;
    Ok(report
        .outputs()
        .map(|(name, error)| (name.to_owned(), error))
        .collect())
}
