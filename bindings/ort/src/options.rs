//! A session's settings.

use std::ffi::{c_char, c_int};

use ort_sys::{OrtApi, OrtSessionOptions, OrtStatusPtr, os_char};
use tindra::{Model, ModelBuilder, onnxruntime};

use crate::environment::Environment;
use crate::handle::{Handle, release, text};
use crate::status::{Failure, Result, give, status};

#[derive(Clone, Default)]
pub struct SessionOptions {
    thread_limit: Option<usize>,
    uses_global_threads: bool,
}

impl Handle for SessionOptions {
    type Opaque = OrtSessionOptions;
}

impl SessionOptions {
    pub fn builder(&self, environment: &Environment) -> Result<ModelBuilder> {
        let thread_limit = if self.uses_global_threads {
            environment.thread_limit
        } else {
            self.thread_limit
        };
        Ok(match thread_limit {
            Some(_) => Model::builder().host(&onnxruntime::host(thread_limit)?),
            // The default host, so that a program which also uses Tindra directly has one pool.
            None => Model::builder(),
        })
    }
}

pub fn install(api: &mut OrtApi) {
    api.CreateSessionOptions = CreateSessionOptions;
    api.CloneSessionOptions = CloneSessionOptions;
    api.SetIntraOpNumThreads = SetIntraOpNumThreads;
    api.DisablePerSessionThreads = DisablePerSessionThreads;
    api.AddFreeDimensionOverrideByName = AddFreeDimensionOverrideByName;
    api.AddFreeDimensionOverride = AddFreeDimensionOverrideByName;
    api.AddSessionConfigEntry = AddSessionConfigEntry;
    api.SetOptimizedModelFilePath = SetOptimizedModelFilePath;
    api.EnableProfiling = EnableProfiling;
    api.ReleaseSessionOptions = release::<SessionOptions>;
}

unsafe extern "system" fn CreateSessionOptions(out: *mut *mut OrtSessionOptions) -> OrtStatusPtr {
    give(out, SessionOptions::default().into_handle())
}

unsafe extern "system" fn CloneSessionOptions(
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSessionOptions,
) -> OrtStatusPtr {
    give(out, SessionOptions::get(options).clone().into_handle())
}

unsafe extern "system" fn SetIntraOpNumThreads(
    options: *mut OrtSessionOptions,
    threads: c_int,
) -> OrtStatusPtr {
    SessionOptions::get_mut(options).thread_limit = onnxruntime::thread_limit(threads);
    OrtStatusPtr::default()
}

unsafe extern "system" fn DisablePerSessionThreads(
    options: *mut OrtSessionOptions,
) -> OrtStatusPtr {
    SessionOptions::get_mut(options).uses_global_threads = true;
    OrtStatusPtr::default()
}

/// A hint here, since Tindra compiles once for all sizes.
unsafe extern "system" fn AddFreeDimensionOverrideByName(
    _: *mut OrtSessionOptions,
    _name: *const c_char,
    _size: i64,
) -> OrtStatusPtr {
    OrtStatusPtr::default()
}

unsafe extern "system" fn AddSessionConfigEntry(
    _: *mut OrtSessionOptions,
    key: *const c_char,
    _value: *const c_char,
) -> OrtStatusPtr {
    status(|| match text(key)? {
        key if onnxruntime::is_hint(key) => Ok(()),
        key => Err(Failure::lacking(&format!("the setting {key:?}"))),
    })
}

unsafe extern "system" fn SetOptimizedModelFilePath(
    _: *mut OrtSessionOptions,
    _: *const os_char,
) -> OrtStatusPtr {
    Failure::lacking("saving the optimised model").into_status()
}

unsafe extern "system" fn EnableProfiling(
    _: *mut OrtSessionOptions,
    _: *const os_char,
) -> OrtStatusPtr {
    Failure::lacking("ONNX Runtime's profiles").into_status()
}
