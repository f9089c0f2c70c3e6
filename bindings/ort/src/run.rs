//! Running a model, and stopping it.

use std::collections::HashMap;
use std::ffi::{c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use ort_sys::{
    OrtApi, OrtRunOptions, OrtSession, OrtStatusPtr, OrtValue, RunAsyncCallbackFn, os_char,
};
use tindra::runtime::{Error, Ticket};
use tindra::{Context, Model, RunOptions, Value};

use crate::handle::{Handle, array, release, text};
use crate::status::{Failure, Result, give, status};
use crate::value::HeldValue;

/// What the C API's run options do here: they stop the runs that use them.
#[derive(Default)]
struct Terminator(Mutex<Runs>);

#[derive(Default)]
struct Runs {
    are_terminated: bool,
    /// By the thread that waits for each.
    tickets: HashMap<ThreadId, Ticket>,
}

impl Handle for Terminator {
    type Opaque = OrtRunOptions;
}

impl Terminator {
    fn runs(&self) -> MutexGuard<'_, Runs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, model: &Model, context: Context, options: &RunOptions) -> Result<Context> {
        let caller = thread::current().id();
        let mut runs = self.runs();
        if runs.are_terminated {
            return Err(Error::Cancelled.into());
        }
        let pending = model.submit(context, options)?;
        runs.tickets.insert(caller, pending.ticket());
        drop(runs);

        let completion = pending.wait();
        self.runs().tickets.remove(&caller);
        Ok(completion.into_result()?)
    }
}

/// The values of the named outputs, in that order.
pub unsafe fn run(
    session: *const OrtSession,
    run_options: *const OrtRunOptions,
    mut context: Context,
    names: &[&str],
) -> Result<Vec<Value>> {
    let model = Model::get(session);
    let options = RunOptions::new()
        .with_wait_for_room(true)
        .with_fetch(names.iter().copied());
    if run_options.is_null() {
        model.run_with(&mut context, &options)?;
    } else {
        context = Terminator::get(run_options).run(model, context, &options)?;
    }
    // The context goes when this returns, so each output has one owner and need not be copied.
    names
        .iter()
        .map(|name| Ok(context.output(name)?.clone()))
        .collect()
}

pub fn install(api: &mut OrtApi) {
    api.CreateRunOptions = CreateRunOptions;
    api.RunOptionsSetTerminate = RunOptionsSetTerminate;
    api.RunOptionsUnsetTerminate = RunOptionsUnsetTerminate;
    api.RunOptionsEnableProfiling = RunOptionsEnableProfiling;
    api.Run = Run;
    api.RunAsync = RunAsync;
    api.ReleaseRunOptions = release::<Terminator>;
}

unsafe extern "system" fn CreateRunOptions(out: *mut *mut OrtRunOptions) -> OrtStatusPtr {
    give(out, Terminator::default().into_handle())
}

unsafe extern "system" fn RunOptionsSetTerminate(options: *mut OrtRunOptions) -> OrtStatusPtr {
    let mut runs = Terminator::get(options).runs();
    runs.are_terminated = true;
    runs.tickets.values().for_each(Ticket::cancel);
    OrtStatusPtr::default()
}

unsafe extern "system" fn RunOptionsUnsetTerminate(options: *mut OrtRunOptions) -> OrtStatusPtr {
    Terminator::get(options).runs().are_terminated = false;
    OrtStatusPtr::default()
}

unsafe extern "system" fn RunOptionsEnableProfiling(
    _: *mut OrtRunOptions,
    _: *const os_char,
) -> OrtStatusPtr {
    Failure::lacking("ONNX Runtime's profiles").into_status()
}

unsafe extern "system" fn Run(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
) -> OrtStatusPtr {
    status(|| {
        let mut context = Context::new();
        for (&name, &input) in array(input_names, input_count)
            .iter()
            .zip(array(inputs, input_count))
        {
            context.set_input(text(name)?, HeldValue::get(input).to_value()?);
        }
        let names = array(output_names, output_count)
            .iter()
            .map(|&name| text(name));
        let names = names.collect::<Result<Vec<_>>>()?;

        // The caller frees nothing after a failure, so nothing is handed over before the last one.
        let mut fresh = Vec::new();
        for (index, value) in run(session, options, context, &names)?
            .into_iter()
            .enumerate()
        {
            let slot = outputs.add(index);
            if slot.read().is_null() {
                fresh.push((slot, HeldValue::new(value)?));
            } else {
                HeldValue::get(slot.read()).overwrite(&value)?;
            }
        }
        for (slot, value) in fresh {
            slot.write(value.into_handle());
        }
        Ok(())
    })
}

/// Work that holds the caller's pointers.
struct Deferred<F>(F);

// SAFETY: the caller of `RunAsync` keeps what they point to alive and unchanged until the callback.
unsafe impl<F> Send for Deferred<F> {}

impl<F: FnOnce()> Deferred<F> {
    fn call(self) {
        self.0();
    }
}

unsafe extern "system" fn RunAsync(
    session: *mut OrtSession,
    options: *const OrtRunOptions,
    input_names: *const *const c_char,
    inputs: *const *const OrtValue,
    input_count: usize,
    output_names: *const *const c_char,
    output_count: usize,
    outputs: *mut *mut OrtValue,
    callback: RunAsyncCallbackFn,
    user_data: *mut c_void,
) -> OrtStatusPtr {
    status(|| {
        let callback = callback.ok_or_else(|| Failure::invalid("there is no callback"))?;
        let work = Deferred(move || {
            let result = Run(
                session,
                options,
                input_names,
                inputs,
                input_count,
                output_names,
                output_count,
                outputs,
            );
            callback(user_data, outputs, output_count, result);
        });
        // This thread only waits. The host's threads compute.
        let waiter = thread::Builder::new().spawn(|| work.call());
        waiter.map(drop).map_err(Failure::new)
    })
}
