//! ONNX Runtime's conventions, for the bindings that stand in for it. Not part of the API.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use crate::builder::start_host;
use crate::ir::{Dim, Port, TensorType, Type};
use crate::{Context, Error, Host, Model, Result, backend, onnx, runtime};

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

/// Whether a session can ignore this configuration key, and still compute the same.
pub fn is_hint(key: &str) -> bool {
    HINTS.iter().any(|hint| key.starts_with(hint))
}

/// How many threads a session gets that asks for `wanted`, or `None` for all that there are.
pub fn thread_limit(wanted: impl TryInto<usize>) -> Option<usize> {
    // A negative number asks for all, as 0 does.
    let wanted = wanted.try_into().ok()?;
    let available = std::thread::available_parallelism().map_or(1, NonZero::get);
    (1..available).contains(&wanted).then_some(wanted)
}

/// The host that all sessions with this [`thread_limit`] share.
pub fn host(thread_limit: Option<usize>) -> Result<Host> {
    // A forked child has its parent's hosts but not their threads, so the process is in the key.
    static HOSTS: Mutex<BTreeMap<(u32, Option<usize>), Host>> = Mutex::new(BTreeMap::new());
    let key = (std::process::id(), thread_limit);

    let mut hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(host) = hosts.get(&key) {
        return Ok(host.clone());
    }
    let host = start_host(thread_limit, Vec::new())?;
    hosts.insert(key, host.clone());
    Ok(host)
}

/// Whether a run can be stopped and started again without a trace.
pub fn can_repeat(model: &Model, context: &Context) -> bool {
    // Feeding a default runs a variant, which may draw random numbers where the model does not.
    let may_be_fed = |name| context.state().is_some() || context.input(name).is_some();
    !model.has_effects() && !model.inputs_with_defaults().any(may_be_fed)
}

/// An output's inferred type, with the file's declaration for all but the sizes that are certain.
pub fn output_type(model: &Model, output: &Port) -> Type {
    let inferred = output.ty();
    let declared = model.metadata().output_shape(output.name());
    let (Type::Tensor(_), Some(declared)) = (inferred, declared) else {
        return inferred.clone();
    };
    let merge = |(inferred, declared): (&Dim, &Dim)| {
        if inferred.size().is_some() || declared.is_unknown() {
            inferred.clone()
        } else {
            declared.clone()
        }
    };
    let shape = match inferred.shape() {
        None => declared.to_vec(),
        Some(shape) if shape.len() == declared.len() => {
            shape.iter().zip(declared).map(merge).collect()
        }
        Some(shape) => shape.to_vec(),
    };
    TensorType::new(inferred.dtype(), shape).into()
}

/// The status codes that Tindra's errors have a counterpart among.
pub enum ErrorCode {
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
}

impl ErrorCode {
    pub fn of(error: &Error) -> Self {
        match error {
            _ if error.is_unsupported() => Self::NotImplemented,
            Error::Onnx(onnx::Error::Read {
                kind: ErrorKind::NotFound,
                ..
            }) => Self::NoSuchFile,
            Error::Onnx(onnx::Error::NotOnnx(_)) => Self::InvalidProtobuf,
            Error::Onnx(onnx::Error::Invalid(_)) => Self::InvalidGraph,
            Error::Ir(_) | Error::Disagreement { .. } => Self::InvalidArgument,
            Error::Runtime(
                runtime::Error::Ir(_)
                | runtime::Error::NoOutput { .. }
                | runtime::Error::Device {
                    cause: backend::Error::Ir(_),
                    ..
                },
            ) => Self::InvalidArgument,
            _ => Self::Fail,
        }
    }
}
