//! Puts Tindra behind the `ort` crate, so that programs and libraries that use it need no ONNX
//! Runtime.
//!
//! Give `ort` its feature `alternative-backend`, and call this before anything else of it:
//!
//! ```
//! ort::set_api(tindra_ort::api());
//! ```
//!
//! What Tindra lacks returns an error with the code `NotImplemented`.

// The modules implement ONNX Runtime's C API, under its names. All their functions have one
// contract, which `ort` keeps: each pointer is what `onnxruntime_c_api.h` says, and each handle
// was made here and has not been released.
#![allow(non_snake_case, unsafe_code, unsafe_op_in_unsafe_fn)]

mod binding;
mod copier;
mod environment;
mod handle;
mod memory;
mod metadata;
mod options;
mod run;
mod session;
mod status;
mod types;
mod value;

use ort_sys::OrtApi;

/// The table of functions to give to `ort::set_api`.
pub fn api() -> OrtApi {
    // Its functions accept tuning hints, and fail for everything else.
    let mut api = ort_sys::stub::api();
    binding::install(&mut api);
    environment::install(&mut api);
    memory::install(&mut api);
    metadata::install(&mut api);
    options::install(&mut api);
    run::install(&mut api);
    session::install(&mut api);
    types::install(&mut api);
    value::install(&mut api);
    api
}
