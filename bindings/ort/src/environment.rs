//! The environment, which only limits threads: Tindra neither logs through it nor has providers.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use ort_sys::{
    OrtApi, OrtEnv, OrtEpDevice, OrtLoggingFunction, OrtLoggingLevel, OrtStatusPtr,
    OrtThreadingOptions, os_char,
};
use tindra::onnxruntime;

use crate::handle::{Handle, release};
use crate::status::{Failure, give};

#[derive(Default)]
pub struct Environment {
    pub thread_limit: Option<usize>,
}

impl Handle for Environment {
    type Opaque = OrtEnv;
}

#[derive(Default)]
struct ThreadingOptions {
    thread_limit: Option<usize>,
}

impl Handle for ThreadingOptions {
    type Opaque = OrtThreadingOptions;
}

pub fn install(api: &mut OrtApi) {
    api.CreateEnv = CreateEnv;
    api.CreateEnvWithCustomLogger = CreateEnvWithCustomLogger;
    api.CreateThreadingOptions = CreateThreadingOptions;
    api.CreateEnvWithGlobalThreadPools = CreateEnvWithGlobalThreadPools;
    api.CreateEnvWithCustomLoggerAndGlobalThreadPools =
        CreateEnvWithCustomLoggerAndGlobalThreadPools;
    api.ReleaseEnv = release::<Environment>;
    api.SetGlobalIntraOpNumThreads = SetGlobalIntraOpNumThreads;
    api.ReleaseThreadingOptions = release::<ThreadingOptions>;
    api.GetBuildInfoString = GetBuildInfoString;
    api.GetAvailableProviders = GetAvailableProviders;
    api.ReleaseAvailableProviders = ReleaseAvailableProviders;
    api.GetEpDevices = GetEpDevices;
    api.RegisterExecutionProviderLibrary = RegisterExecutionProviderLibrary;
}

unsafe extern "system" fn CreateEnv(
    _: OrtLoggingLevel,
    _id: *const c_char,
    out: *mut *mut OrtEnv,
) -> OrtStatusPtr {
    give(out, Environment::default().into_handle())
}

unsafe extern "system" fn CreateEnvWithCustomLogger(
    _: OrtLoggingFunction,
    _logger: *mut c_void,
    level: OrtLoggingLevel,
    id: *const c_char,
    out: *mut *mut OrtEnv,
) -> OrtStatusPtr {
    CreateEnv(level, id, out)
}

unsafe extern "system" fn CreateThreadingOptions(
    out: *mut *mut OrtThreadingOptions,
) -> OrtStatusPtr {
    give(out, ThreadingOptions::default().into_handle())
}

unsafe extern "system" fn SetGlobalIntraOpNumThreads(
    options: *mut OrtThreadingOptions,
    threads: c_int,
) -> OrtStatusPtr {
    ThreadingOptions::get_mut(options).thread_limit = onnxruntime::thread_limit(threads);
    OrtStatusPtr::default()
}

unsafe extern "system" fn CreateEnvWithGlobalThreadPools(
    _: OrtLoggingLevel,
    _id: *const c_char,
    threading: *const OrtThreadingOptions,
    out: *mut *mut OrtEnv,
) -> OrtStatusPtr {
    let thread_limit = ThreadingOptions::get(threading).thread_limit;
    give(out, Environment { thread_limit }.into_handle())
}

unsafe extern "system" fn CreateEnvWithCustomLoggerAndGlobalThreadPools(
    _: OrtLoggingFunction,
    _logger: *mut c_void,
    level: OrtLoggingLevel,
    id: *const c_char,
    threading: *const OrtThreadingOptions,
    out: *mut *mut OrtEnv,
) -> OrtStatusPtr {
    CreateEnvWithGlobalThreadPools(level, id, threading, out)
}

unsafe extern "system" fn GetBuildInfoString() -> *const c_char {
    concat!("Tindra ", env!("CARGO_PKG_VERSION"), "\0")
        .as_ptr()
        .cast()
}

unsafe extern "system" fn GetAvailableProviders(
    out: *mut *mut *mut c_char,
    count: *mut c_int,
) -> OrtStatusPtr {
    const PROVIDERS: &[*const c_char] = &[c"CPUExecutionProvider".as_ptr()];
    count.write(1);
    give(out, PROVIDERS.as_ptr().cast_mut().cast())
}

unsafe extern "system" fn ReleaseAvailableProviders(_: *mut *mut c_char, _: c_int) -> OrtStatusPtr {
    OrtStatusPtr::default()
}

unsafe extern "system" fn GetEpDevices(
    _: *const OrtEnv,
    out: *mut *const *const OrtEpDevice,
    count: *mut usize,
) -> OrtStatusPtr {
    count.write(0);
    give(out, ptr::dangling())
}

unsafe extern "system" fn RegisterExecutionProviderLibrary(
    _: *mut OrtEnv,
    _name: *const c_char,
    _path: *const os_char,
) -> OrtStatusPtr {
    Failure::lacking("libraries of execution providers").into_status()
}
