use std::any::Any;
use std::sync::{Arc, Mutex};

use tindra_backend::device::{Device, DeviceInfo, Done, Instance, Job, Resident};
use tindra_backend::{Backend, CompileOptions, Error, Memory, Program, Result};
use tindra_ir::{Graph, NodeId, Value};

use super::Gate;
use crate::lock;

/// A way for a [`Rigged`] device to go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It does not start.
    Start,
    /// It loads nothing.
    Load,
    /// Every run fails.
    Run,
    /// It panics when given a run.
    Panic,
    /// Every copy fails.
    Copy,
    /// It says that it is lost, and every load, run and copy fails.
    Lost,
}

/// Wraps any device so that a test can hold back its loads and runs, make it fail, and see what it
/// was given.
pub struct Rigged {
    inner: Arc<dyn Device>,
    adjust_info: Box<dyn Fn(DeviceInfo) -> DeviceInfo + Send + Sync>,
    backend_name: Option<String>,
    controls: Arc<Controls>,
}

#[derive(Default)]
struct Controls {
    runs: Gate,
    loads: Gate,
    fault: Mutex<Option<Fault>>,
    /// One for each instance that has ever been loaded.
    instances: Mutex<Vec<InstanceRecord>>,
    compilations: Mutex<usize>,
    stopped_runs: Mutex<usize>,
}

struct InstanceRecord {
    runs: usize,
    is_loaded: bool,
}

impl Controls {
    /// Fails if this is the fault that is set.
    fn check(&self, fault: Fault) -> Result<()> {
        if *lock(&self.fault) == Some(fault) {
            Err(Error::Failed(format!("rigged fault: {fault:?}")))
        } else {
            Ok(())
        }
    }

    /// As [`Self::check`], but also fails if the device is lost.
    fn check_reachable(&self, fault: Fault) -> Result<()> {
        if let Err(error) = self.check(Fault::Lost) {
            return Err(Error::Lost(error.to_string()));
        }
        self.check(fault)
    }
}

impl Rigged {
    /// A wrapper that changes nothing yet.
    pub fn new(inner: Arc<dyn Device>) -> Self {
        Self {
            inner,
            adjust_info: Box::new(|info| info),
            backend_name: None,
            controls: Arc::default(),
        }
    }

    /// Changes what it says of its limits and abilities.
    #[must_use]
    pub fn with_info(
        self,
        adjust: impl Fn(DeviceInfo) -> DeviceInfo + Send + Sync + 'static,
    ) -> Self {
        Self {
            adjust_info: Box::new(adjust),
            ..self
        }
    }

    /// Makes its backend pass for another.
    #[must_use]
    pub fn with_backend_name(self, name: &str) -> Self {
        Self {
            backend_name: Some(name.to_owned()),
            ..self
        }
    }

    /// The gate that runs pass on their way in. A held run holds no thread.
    pub fn runs(&self) -> &Gate {
        &self.controls.runs
    }

    /// The gate that loads pass. A held load blocks its thread.
    pub fn loads(&self) -> &Gate {
        &self.controls.loads
    }

    /// Makes it go wrong, or right again.
    pub fn set_fault(&self, fault: Option<Fault>) {
        *lock(&self.controls.fault) = fault;
    }

    /// The runs given to each instance that it has ever loaded, held ones included.
    pub fn runs_by_instance(&self) -> Vec<usize> {
        lock(&self.controls.instances)
            .iter()
            .map(|instance| instance.runs)
            .collect()
    }

    /// How many runs had been told to stop by the time that they passed the gate.
    pub fn stopped_runs(&self) -> usize {
        *lock(&self.controls.stopped_runs)
    }

    /// How many instances are loaded now.
    pub fn loaded(&self) -> usize {
        lock(&self.controls.instances)
            .iter()
            .filter(|instance| instance.is_loaded)
            .count()
    }

    /// How many graphs its backend has been asked to compile.
    pub fn compilations(&self) -> usize {
        *lock(&self.controls.compilations)
    }
}

/// The device within a [`Rigged`], since a device recognises its peers by their own type.
fn unwrapped(device: &dyn Device) -> &dyn Device {
    match (device as &dyn Any).downcast_ref::<Rigged>() {
        Some(rigged) => &*rigged.inner,
        None => device,
    }
}

impl Device for Rigged {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(RiggedBackend {
            inner: self.inner.backend(),
            name: self.backend_name.clone(),
            controls: self.controls.clone(),
        })
    }

    fn info(&self) -> DeviceInfo {
        (self.adjust_info)(self.inner.info())
    }

    fn start(&self) -> Result<()> {
        self.controls.check(Fault::Start)?;
        self.inner.start()
    }

    fn is_lost(&self) -> bool {
        self.controls.check(Fault::Lost).is_err() || self.inner.is_lost()
    }

    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>> {
        self.controls.loads.wait();
        self.controls.check_reachable(Fault::Load)?;
        let inner = self.inner.load(program)?.into();
        let mut instances = lock(&self.controls.instances);
        instances.push(InstanceRecord {
            runs: 0,
            is_loaded: true,
        });
        Ok(Box::new(RiggedInstance {
            inner,
            index: instances.len() - 1,
            controls: self.controls.clone(),
        }))
    }

    fn memory_in_use(&self) -> usize {
        self.inner.memory_in_use()
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        self.copy_or_fail(done, |done| self.inner.upload(value, done));
    }

    fn download(&self, value: &Resident, done: Done<Value>) {
        self.copy_or_fail(done, |done| self.inner.download(value, done));
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        self.inner.reaches(unwrapped(peer))
    }

    fn copy_from_peer(&self, peer: &dyn Device, value: &Resident, done: Done<Resident>) {
        self.copy_or_fail(done, |done| {
            self.inner.copy_from_peer(unwrapped(peer), value, done)
        });
    }
}

impl Rigged {
    fn copy_or_fail<T>(&self, done: Done<T>, copy: impl FnOnce(Done<T>)) {
        match self.controls.check_reachable(Fault::Copy) {
            Ok(()) => copy(done),
            Err(error) => done.finish(Err(error)),
        }
    }
}

impl std::fmt::Debug for Rigged {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Rigged").field(&self.name()).finish()
    }
}

struct RiggedInstance {
    inner: Arc<dyn Instance>,
    index: usize,
    controls: Arc<Controls>,
}

impl Instance for RiggedInstance {
    fn run(&self, job: Job) {
        lock(&self.controls.instances)[self.index].runs += 1;
        if let Err(fault) = self.controls.check(Fault::Panic) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(fault));
        }
        let inner = self.inner.clone();
        let controls = self.controls.clone();
        self.controls.runs.arrive(move || {
            if job.is_stopped() {
                *lock(&controls.stopped_runs) += 1;
            }
            match controls.check_reachable(Fault::Run) {
                Ok(()) => inner.run(job),
                Err(error) => job.finish(Err(error)),
            }
        });
    }

    fn release_idle_memory(&self) {
        self.inner.release_idle_memory();
    }

    fn evict(&self) {
        lock(&self.controls.instances)[self.index].is_loaded = false;
        self.inner.evict();
    }
}

impl Drop for RiggedInstance {
    fn drop(&mut self) {
        lock(&self.controls.instances)[self.index].is_loaded = false;
    }
}

struct RiggedBackend {
    inner: Arc<dyn Backend>,
    name: Option<String>,
    controls: Arc<Controls>,
}

impl Backend for RiggedBackend {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(self.inner.name())
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        self.inner.supports(graph, node)
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        *lock(&self.controls.compilations) += 1;
        self.inner.compile(graph, options)
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        self.inner.estimate_memory(graph, options)
    }

    fn cost_factors(&self, graph: &Graph, node: NodeId) -> (f64, f64) {
        self.inner.cost_factors(graph, node)
    }

    fn wants_fixed_shapes(&self) -> bool {
        self.inner.wants_fixed_shapes()
    }
}
