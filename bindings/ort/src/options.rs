//! A session's settings.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};

use ort_sys::{OrtApi, OrtSessionOptions, OrtStatusPtr, os_char};
use tindra::runtime::LocalDevice;
use tindra::{Cpu, Host, Model, ModelBuilder};

use crate::handle::{Handle, release, text};
use crate::status::{Failure, Result, give, status};

/// How the configuration keys start that only tune ONNX Runtime, or allow it to round.
const HINTS: &[&str] = &[
    "mlas.",
    "optimization.",
    "session.disable_aot_function_inlining",
    "session.disable_cpu_ep_fallback",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.load_model_format",
    "session.qdq",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_ort_model_bytes",
    "session.x64quantprecision",
];

#[derive(Clone, Default)]
pub struct SessionOptions {
    threads: Option<NonZero<usize>>,
}

impl Handle for SessionOptions {
    type Opaque = OrtSessionOptions;
}

impl SessionOptions {
    pub fn builder(&self) -> Result<ModelBuilder> {
        let available = std::thread::available_parallelism().ok();
        let builder = Model::builder();
        Ok(match self.threads {
            Some(threads) if Some(threads) < available => builder.host(&host_with(threads.get())?),
            _ => builder,
        })
    }
}

/// Sessions that ask for the same number of threads share them.
fn host_with(threads: usize) -> Result<Host> {
    static HOSTS: Mutex<BTreeMap<usize, Host>> = Mutex::new(BTreeMap::new());
    let mut hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(host) = hosts.get(&threads) {
        return Ok(host.clone());
    }
    let device = LocalDevice::new("cpu0", Arc::new(Cpu::new()));
    let host = Host::builder().device(device).threads(threads).build()?;
    hosts.insert(threads, host.clone());
    Ok(host)
}

pub fn install(api: &mut OrtApi) {
    api.CreateSessionOptions = CreateSessionOptions;
    api.CloneSessionOptions = CloneSessionOptions;
    api.SetIntraOpNumThreads = SetIntraOpNumThreads;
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
    SessionOptions::get_mut(options).threads = threads.try_into().ok().and_then(NonZero::new);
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
        key if HINTS.iter().any(|hint| key.starts_with(hint)) => Ok(()),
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
