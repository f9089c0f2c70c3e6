//! Loading a model, and describing its inputs and outputs.

use std::ffi::{c_char, c_void};
use std::{iter, ptr};

use ort_sys::{
    OrtAllocator, OrtApi, OrtEnv, OrtMemoryInfo, OrtModelMetadata, OrtPrepackedWeightsContainer,
    OrtSession, OrtSessionOptions, OrtStatusPtr, OrtTypeInfo, os_char,
};
use tindra::ir::Port;
use tindra::{Model, onnxruntime};

use crate::copier;
use crate::environment::Environment;
use crate::handle::{Handle, array, fill, path, release};
use crate::memory::{MAIN_MEMORY, allocated_text};
use crate::options::SessionOptions;
use crate::status::{Failure, Result, give, try_give};
use crate::types::TypeInfo;

impl Handle for Model {
    type Opaque = OrtSession;
}

pub fn install(api: &mut OrtApi) {
    api.CreateSession = CreateSession;
    api.CreateSessionFromArray = CreateSessionFromArray;
    api.SessionGetModelMetadata = SessionGetModelMetadata;
    api.SessionGetInputCount = SessionGetInputCount;
    api.SessionGetInputName = SessionGetInputName;
    api.SessionGetInputTypeInfo = SessionGetInputTypeInfo;
    api.SessionGetOutputCount = SessionGetOutputCount;
    api.SessionGetOutputName = SessionGetOutputName;
    api.SessionGetOutputTypeInfo = SessionGetOutputTypeInfo;
    api.SessionGetOverridableInitializerCount = SessionGetOverridableInitializerCount;
    api.SessionGetMemoryInfoForInputs = memory_of_ports;
    api.SessionGetMemoryInfoForOutputs = memory_of_ports;
    api.ReleaseSession = release::<Model>;
    api.CreatePrepackedWeightsContainer = CreatePrepackedWeightsContainer;
    api.CreateSessionWithPrepackedWeightsContainer = CreateSessionWithPrepackedWeightsContainer;
    api.CreateSessionFromArrayWithPrepackedWeightsContainer =
        CreateSessionFromArrayWithPrepackedWeightsContainer;
}

unsafe extern "system" fn CreateSession(
    environment: *const OrtEnv,
    file: *const os_char,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    try_give(out, || {
        let builder = SessionOptions::get(options).builder(Environment::get(environment))?;
        Ok(builder.load(path(file))?.into_handle())
    })
}

unsafe extern "system" fn CreateSessionFromArray(
    environment: *const OrtEnv,
    bytes: *const c_void,
    length: usize,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    try_give(out, || {
        let builder = SessionOptions::get(options).builder(Environment::get(environment))?;
        let bytes = array(bytes.cast::<u8>(), length);
        let model = match copier::graph(bytes)? {
            Some(graph) => builder.load_graph(graph)?,
            None => builder.load_bytes(bytes.to_vec())?,
        };
        Ok(model.into_handle())
    })
}

unsafe extern "system" fn SessionGetModelMetadata(
    session: *const OrtSession,
    out: *mut *mut OrtModelMetadata,
) -> OrtStatusPtr {
    give(out, Model::get(session).metadata().clone().into_handle())
}

unsafe extern "system" fn SessionGetInputCount(
    session: *const OrtSession,
    out: *mut usize,
) -> OrtStatusPtr {
    give(out, Model::get(session).inputs().len())
}

unsafe extern "system" fn SessionGetInputName(
    session: *const OrtSession,
    index: usize,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    let ports = Model::get(session).inputs();
    try_give(out, || allocated_text(port(ports, index)?.name()))
}

unsafe extern "system" fn SessionGetInputTypeInfo(
    session: *const OrtSession,
    index: usize,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    let ports = Model::get(session).inputs();
    try_give(out, || {
        Ok(TypeInfo::of(port(ports, index)?.ty())?.into_handle())
    })
}

unsafe extern "system" fn SessionGetOutputCount(
    session: *const OrtSession,
    out: *mut usize,
) -> OrtStatusPtr {
    give(out, Model::get(session).outputs().len())
}

unsafe extern "system" fn SessionGetOutputName(
    session: *const OrtSession,
    index: usize,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    let ports = Model::get(session).outputs();
    try_give(out, || allocated_text(port(ports, index)?.name()))
}

unsafe extern "system" fn SessionGetOutputTypeInfo(
    session: *const OrtSession,
    index: usize,
    out: *mut *mut OrtTypeInfo,
) -> OrtStatusPtr {
    let model = Model::get(session);
    try_give(out, || {
        let ty = onnxruntime::output_type(model, port(model.outputs(), index)?);
        Ok(TypeInfo::of(&ty)?.into_handle())
    })
}

/// Inputs that have a default can be fed, but their types are not kept, so none is listed.
unsafe extern "system" fn SessionGetOverridableInitializerCount(
    _: *const OrtSession,
    out: *mut usize,
) -> OrtStatusPtr {
    give(out, 0)
}

unsafe extern "system" fn memory_of_ports(
    _: *const OrtSession,
    out: *mut *const OrtMemoryInfo,
    count: usize,
) -> OrtStatusPtr {
    fill(out, count, iter::repeat(MAIN_MEMORY.cast_const()));
    OrtStatusPtr::default()
}

fn port(ports: &[Port], index: usize) -> Result<&Port> {
    let missing = || Failure::invalid(format!("there is no input or output {index}"));
    ports.get(index).ok_or_else(missing)
}

/// Sharing packed weights between sessions is a hint.
unsafe extern "system" fn CreatePrepackedWeightsContainer(
    out: *mut *mut OrtPrepackedWeightsContainer,
) -> OrtStatusPtr {
    give(out, ptr::dangling_mut())
}

unsafe extern "system" fn CreateSessionWithPrepackedWeightsContainer(
    environment: *const OrtEnv,
    file: *const os_char,
    options: *const OrtSessionOptions,
    _: *mut OrtPrepackedWeightsContainer,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    CreateSession(environment, file, options, out)
}

unsafe extern "system" fn CreateSessionFromArrayWithPrepackedWeightsContainer(
    environment: *const OrtEnv,
    bytes: *const c_void,
    length: usize,
    options: *const OrtSessionOptions,
    _: *mut OrtPrepackedWeightsContainer,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    CreateSessionFromArray(environment, bytes, length, options, out)
}
