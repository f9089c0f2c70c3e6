//! Loading, describing and running a model.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{IntoPyDict, PyDict};
use tindra::ir::{Dim, Port, Symbol, Type};
use tindra::{Batching, Context, DType, Error, RunOptions, onnxruntime, runtime};

use crate::arrays::Memory;
use crate::error::raise;
use crate::process::{ProcessLocal, host, lock};
use crate::request::{Delivery, Outputs, Request, State, run_options};
use crate::values::to_input;
use crate::waiting::wait_checking;

/// A run on the calling thread cannot notice Ctrl-C, and handing it to another thread costs more
/// than a tiny model does. So runs stay on the caller while recent ones took less than this.
const QUICK_RUN: Duration = Duration::from_millis(10);
/// One that then takes this long after all is started again, on another thread. A model that draws
/// random numbers would skip some that way, and so never runs on the caller.
const LONGEST_DEAF_RUN: Duration = Duration::from_millis(200);

#[pyclass(frozen)]
pub struct Model {
    model: ProcessLocal<tindra::Model>,
    input_types: HashMap<String, Type>,
    /// The longest of the recent runs. It fades with each one.
    recent_run: Mutex<Duration>,
}

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[derive(IntoPyObject)]
enum Axis {
    Size(usize),
    Name(Option<String>),
}

/// A name, a type as ONNX writes it, and a shape.
type Description = (String, String, Vec<Axis>);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, source: Source, threads: usize, is_batched: bool) -> PyResult<Self> {
        let batching = if is_batched {
            Batching::proved()
        } else {
            Batching::off()
        };
        let builder = tindra::Model::builder()
            .host(&host(py, threads)?)
            .batching(batching);
        let model = py.detach(|| match source {
            Source::Bytes(bytes) => builder.load_bytes(bytes),
            Source::Path(path) => builder.load(path),
        });
        let model = model.map_err(raise)?;
        let input_types = model
            .inputs()
            .iter()
            .map(|port| (port.name().to_owned(), port.ty().clone()));
        Ok(Self {
            input_types: input_types.collect(),
            model: ProcessLocal::new(model),
            recent_run: Mutex::new(QUICK_RUN),
        })
    }

    fn inputs(&self) -> PyResult<Vec<Description>> {
        let inputs = self.model.get()?.inputs().iter();
        Ok(inputs
            .map(|port| describe(port.name(), port.ty()))
            .collect())
    }

    fn outputs(&self) -> PyResult<Vec<Description>> {
        let model = self.model.get()?;
        let output = |port: &Port| describe(port.name(), &onnxruntime::output_type(model, port));
        Ok(model.outputs().iter().map(output).collect())
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = self.model.get()?.metadata();
        let fields = PyDict::new(py);
        fields.set_item("producer_name", metadata.producer())?;
        fields.set_item("graph_name", metadata.name())?;
        fields.set_item("domain", metadata.domain())?;
        fields.set_item("description", metadata.description())?;
        fields.set_item("version", metadata.version())?;
        fields.set_item(
            "custom_metadata_map",
            metadata.properties().into_py_dict(py)?,
        )?;
        Ok(fields)
    }

    /// `check` is called now and then, and stops the run by raising.
    fn run<'py>(
        &self,
        names: Vec<String>,
        feeds: &Bound<'py, PyDict>,
        priority: i32,
        timeout: Option<f64>,
        state: Option<&State>,
        check: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Outputs<'py>> {
        let py = feeds.py();
        let model = self.model.get()?;
        let options = fetching(&names, run_options(priority, timeout)?).starting_now();
        // An input may pass into the state as it is, and so outlast the call.
        let memory = if state.is_some() {
            Memory::Copy
        } else {
            Memory::Borrow
        };
        let (mut context, delivery) = self.prepare(names, feeds, state, memory)?;

        let start = Instant::now();
        let is_quick =
            *lock(&self.recent_run) < QUICK_RUN && onnxruntime::can_repeat(model, &context);
        let is_done = is_quick
            && py
                .detach(|| run_briefly(model, &mut context, &options))
                .map_err(raise)?;
        if !is_done {
            let run =
                async { Ok::<_, Error>(model.submit(context, &options)?.await.into_result()?) };
            let check = || check.map_or(Ok(()), |check| check.call0().map(drop));
            context = wait_checking(py, run, check)?.map_err(raise)?;
        }
        let mut recent_run = lock(&self.recent_run);
        *recent_run = start.elapsed().max(*recent_run * 15 / 16);
        drop(recent_run);

        delivery.deliver(py, context)
    }

    fn submit(
        &self,
        names: Vec<String>,
        feeds: &Bound<'_, PyDict>,
        priority: i32,
        timeout: Option<f64>,
        state: Option<&State>,
    ) -> PyResult<Request> {
        let model = self.model.get()?;
        let options = fetching(&names, run_options(priority, timeout)?);
        let (context, delivery) = self.prepare(names, feeds, state, Memory::Copy)?;
        let pending = feeds.py().detach(|| model.submit(context, &options));
        Ok(Request::new(pending.map_err(raise)?, delivery))
    }
}

impl Model {
    fn prepare(
        &self,
        names: Vec<String>,
        feeds: &Bound<'_, PyDict>,
        state: Option<&State>,
        memory: Memory,
    ) -> PyResult<(Context, Delivery)> {
        let mut context = Context::new();
        // Converting runs Python code, which lets other threads change the dict.
        for (name, object) in feeds.copy()? {
            let name: PyBackedStr = name.extract()?;
            let value = to_input(&name, &object, self.input_types.get(&*name), memory)?;
            context.set_input(&name, value);
        }
        let loan = state.map(State::lend).transpose()?;
        if let Some(loan) = &loan {
            context.set_state(loan.state.clone());
        }
        Ok((context, Delivery { names, loan }))
    }
}

fn fetching(names: &[String], options: RunOptions) -> RunOptions {
    if names.is_empty() {
        options
    } else {
        options.with_fetch(names)
    }
}

/// Gives false if the run was given up for taking long, rather than for the caller's deadline.
fn run_briefly(
    model: &tindra::Model,
    context: &mut Context,
    options: &RunOptions,
) -> tindra::Result<bool> {
    let now = Instant::now();
    let limit = now + LONGEST_DEAF_RUN;
    if options
        .deadline_from(now)
        .is_some_and(|deadline| deadline <= limit)
    {
        return model.run_with(context, options).map(|()| true);
    }
    match model.run_with(context, &options.clone().with_deadline(limit)) {
        Err(Error::Runtime(runtime::Error::Timeout)) => Ok(false),
        result => result.map(|()| true),
    }
}

fn describe(name: &str, ty: &Type) -> Description {
    let axis = |dim: &Dim| match dim.size() {
        Some(size) => Axis::Size(size),
        None => Axis::Name(dim.as_symbol().and_then(Symbol::name).map(str::to_owned)),
    };
    let shape = ty.shape().unwrap_or_default().iter().map(axis);
    (name.to_owned(), type_name(ty), shape.collect())
}

fn type_name(ty: &Type) -> String {
    let tensor = format!("tensor({})", element_name(ty.dtype()));
    match *ty {
        Type::Optional(ref inner) => format!("optional({})", type_name(inner)),
        Type::Sequence(_) => format!("seq({tensor})"),
        Type::Map(key, _) => format!("map({},{tensor})", element_name(key)),
        Type::Maps(key, _) => format!("seq(map({},{tensor}))", element_name(key)),
        _ => tensor,
    }
}

fn element_name(dtype: DType) -> String {
    match (dtype, dtype.name().split_at(1)) {
        (DType::F32, _) => "float".to_owned(),
        (DType::F64, _) => "double".to_owned(),
        (DType::BF16, _) => "bfloat16".to_owned(),
        (_, ("f", rest)) => format!("float{rest}"),
        (_, ("i", rest)) => format!("int{rest}"),
        (_, ("u", rest)) => format!("uint{rest}"),
        _ => dtype.name().to_owned(),
    }
}
