//! `tindra._native`, on which the Python package is built. Its API is private to that package.

mod arrays;
mod error;
mod model;
mod process;
mod quantize;
mod request;
mod text;
mod values;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        model::Model,
        quantize::quantize,
        request::{Request, State},
        text::{Generation, Generator, TextModel, download},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn is_hint(key: &str) -> bool {
        tindra::onnxruntime::is_hint(key)
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| tindra_cli::main(&arguments))
    }
}
