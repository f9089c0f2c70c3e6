//! Inputs and outputs that are bound before a run. `ort` also clones tensors this way.

use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ort_sys::{
    OrtAllocator, OrtApi, OrtIoBinding, OrtMemoryInfo, OrtRunOptions, OrtSession, OrtStatusPtr,
    OrtValue,
};
use tindra::{Context, Value};

use crate::handle::{Handle, release, text};
use crate::memory::allocated_copy;
use crate::run::run;
use crate::status::{Result, give, status, try_give};
use crate::value::HeldValue;

/// `ort` keeps the values that it binds alive.
#[derive(Default)]
struct Binding {
    inputs: Vec<(String, *const OrtValue)>,
    /// Each may have a tensor to fill.
    outputs: Vec<(String, Option<*const OrtValue>)>,
    /// Of the last run.
    results: Mutex<Vec<Value>>,
}

impl Handle for Binding {
    type Opaque = OrtIoBinding;
}

impl Binding {
    fn results(&self) -> MutexGuard<'_, Vec<Value>> {
        self.results.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A name that is bound again keeps its position.
unsafe fn bind<T>(bound: &mut Vec<(String, T)>, name: *const c_char, value: T) -> Result<()> {
    let name = text(name)?;
    match bound.iter_mut().find(|(own, _)| own == name) {
        Some(entry) => entry.1 = value,
        None => bound.push((name.to_owned(), value)),
    }
    Ok(())
}

pub fn install(api: &mut OrtApi) {
    api.CreateIoBinding = CreateIoBinding;
    api.BindInput = BindInput;
    api.BindOutput = BindOutput;
    api.BindOutputToDevice = BindOutputToDevice;
    api.ClearBoundInputs = ClearBoundInputs;
    api.ClearBoundOutputs = ClearBoundOutputs;
    api.RunWithBinding = RunWithBinding;
    api.GetBoundOutputValues = GetBoundOutputValues;
    api.ReleaseIoBinding = release::<Binding>;
}

unsafe extern "system" fn CreateIoBinding(
    _: *mut OrtSession,
    out: *mut *mut OrtIoBinding,
) -> OrtStatusPtr {
    give(out, Binding::default().into_handle())
}

unsafe extern "system" fn BindInput(
    binding: *mut OrtIoBinding,
    name: *const c_char,
    value: *const OrtValue,
) -> OrtStatusPtr {
    status(|| bind(&mut Binding::get_mut(binding).inputs, name, value))
}

unsafe extern "system" fn BindOutput(
    binding: *mut OrtIoBinding,
    name: *const c_char,
    value: *const OrtValue,
) -> OrtStatusPtr {
    status(|| bind(&mut Binding::get_mut(binding).outputs, name, Some(value)))
}

unsafe extern "system" fn BindOutputToDevice(
    binding: *mut OrtIoBinding,
    name: *const c_char,
    _: *const OrtMemoryInfo,
) -> OrtStatusPtr {
    status(|| bind(&mut Binding::get_mut(binding).outputs, name, None))
}

unsafe extern "system" fn ClearBoundInputs(binding: *mut OrtIoBinding) {
    Binding::get_mut(binding).inputs.clear();
}

unsafe extern "system" fn ClearBoundOutputs(binding: *mut OrtIoBinding) {
    Binding::get_mut(binding).outputs.clear();
}

unsafe extern "system" fn RunWithBinding(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    binding: *const OrtIoBinding,
) -> OrtStatusPtr {
    status(|| {
        let binding = Binding::get(binding);
        let mut context = Context::new();
        for (name, input) in &binding.inputs {
            context.set_input(name, HeldValue::get(*input).to_value()?);
        }
        let names = Vec::from_iter(binding.outputs.iter().map(|(name, _)| name.as_str()));
        let results = run(session, options, context, &names)?;
        for ((_, target), result) in binding.outputs.iter().zip(&results) {
            if let Some(target) = *target {
                HeldValue::get(target).overwrite(result)?;
            }
        }
        *binding.results() = results;
        Ok(())
    })
}

unsafe extern "system" fn GetBoundOutputValues(
    binding: *const OrtIoBinding,
    _: *mut OrtAllocator,
    out: *mut *mut *mut OrtValue,
    count: *mut usize,
) -> OrtStatusPtr {
    try_give(out, || {
        let results = Binding::get(binding).results().clone();
        let values = results
            .into_iter()
            .map(HeldValue::new)
            .collect::<Result<Vec<_>>>()?;
        count.write(values.len());
        allocated_copy(&Vec::from_iter(values.into_iter().map(Handle::into_handle)))
    })
}
