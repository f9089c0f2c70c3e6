//! A stand-in for real hardware, and an example of an asynchronous device.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use tindra_backend::device::{Datum, Device, DeviceInfo, Done, Instance, Job, Resident};
use tindra_backend::{
    Backend, CompileOptions, Error, Memory, Parallel, Program, Result, Run, Serial,
};
use tindra_ir::{Bindings, Graph, NodeId, Tensor, Value};

use crate::lock;

type Command = Box<dyn FnOnce() + Send>;

/// A device that behaves like an accelerator card, and computes with any blocking backend.
///
/// It has a thread of its own, which does runs and copies in order. It takes only fixed shapes. The
/// host cannot touch its memory: every tensor that goes in or out is copied, and
/// [counted](Self::traffic).
pub struct Accelerator {
    name: String,
    backend: Arc<dyn Backend>,
    card: Arc<Card>,
}

/// The tensors that an [`Accelerator`] has copied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// From the host.
    pub uploads: usize,
    /// To the host.
    pub downloads: usize,
    /// From other accelerators.
    pub from_peers: usize,
}

/// The simulated hardware: a command queue, and counters of memory and copies.
#[derive(Default)]
struct Card {
    /// The thread ends when this is dropped.
    queue: Mutex<Option<mpsc::Sender<Command>>>,
    bytes_in_use: Arc<AtomicUsize>,
    traffic: Mutex<Traffic>,
}

/// Something in a card's memory.
struct Allocation<T> {
    contents: T,
    bytes: usize,
    /// The card's counter. Its address also tells which card this is on.
    bytes_in_use: Arc<AtomicUsize>,
}

impl<T> Drop for Allocation<T> {
    fn drop(&mut self) {
        self.bytes_in_use.fetch_sub(self.bytes, SeqCst);
    }
}

/// A clone would share the tensor's memory, which a real card cannot do.
fn deep_copy(tensor: &Tensor) -> Result<Tensor> {
    let copy = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())?;
    Ok(copy)
}

impl Card {
    /// A command that cannot be queued is dropped, and its job or callback then reports that.
    fn enqueue(self: &Arc<Self>, command: impl FnOnce(&Self) + Send + 'static) {
        let card = self.clone();
        let queue = lock(&self.queue).clone();
        if let Some(queue) = queue {
            drop(queue.send(Box::new(move || command(&card))));
        }
    }

    fn allocate<T>(&self, contents: T, bytes: usize) -> Allocation<T> {
        self.bytes_in_use.fetch_add(bytes, SeqCst);
        Allocation {
            contents,
            bytes,
            bytes_in_use: self.bytes_in_use.clone(),
        }
    }

    fn store(&self, tensor: Tensor) -> Resident {
        let bytes = tensor.bytes().len();
        Resident::new(self.allocate(tensor, bytes))
    }

    fn read(&self, value: &Resident) -> Result<Tensor> {
        let allocation = value.record::<Allocation<Tensor>>()?;
        if !Arc::ptr_eq(&allocation.bytes_in_use, &self.bytes_in_use) {
            return Err(Error::Failed("the value is on another accelerator".into()));
        }
        Ok(allocation.contents.clone())
    }

    fn upload(&self, value: &Value) -> Result<Tensor> {
        lock(&self.traffic).uploads += 1;
        deep_copy(value.tensor()?)
    }

    fn download(&self, tensor: &Tensor) -> Result<Value> {
        lock(&self.traffic).downloads += 1;
        deep_copy(tensor).map(Value::from)
    }

    fn run(&self, program: Arc<dyn Program>, job: &mut Job) -> Result<()> {
        // Bring the inputs onto the card.
        let mut inputs = Vec::new();
        for input in &job.operands().inputs {
            let tensor = match input {
                Datum::Host(value) => self.upload(value)?,
                Datum::Device(value) => self.read(value)?,
            };
            inputs.push(Value::from(tensor));
        }

        // Compute, unless the request was stopped while it waited in the queue.
        let mut results = vec![Value::None; job.operands().outputs.len()];
        let parallel = StoppableSerial(job);
        parallel.checkpoint()?;
        let run = Run::new(&parallel).with_memory_limit(job.memory_limit());
        program.runner().run(&inputs, &mut results, &run)?;

        // Leave each result on the card or copy it to the host, as the job asks.
        let operands = job.operands();
        let destinations = operands.outputs.iter_mut().zip(&operands.stays);
        for (result, (output, &stays)) in results.into_iter().zip(destinations) {
            let tensor = result.into_tensor()?;
            *output = if stays {
                Datum::Device(self.store(tensor))
            } else {
                Datum::Host(self.download(&tensor)?)
            };
        }
        Ok(())
    }
}

/// Runs all work on the calling thread, and stops at a checkpoint once the job is stopped.
struct StoppableSerial<'a>(&'a Job);

impl Parallel for StoppableSerial<'_> {
    fn threads(&self) -> usize {
        1
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        Serial.for_each(pieces, work)
    }

    fn checkpoint(&self) -> Result<()> {
        if self.0.is_stopped() {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

impl Accelerator {
    /// A device with unlimited memory, whose backend is named `accelerator`.
    pub fn new(name: &str, backend: Arc<dyn Backend>) -> Self {
        Self {
            name: name.to_owned(),
            backend: Arc::new(FixedShapes(backend)),
            card: Arc::default(),
        }
    }

    /// What it has copied so far.
    pub fn traffic(&self) -> Traffic {
        *lock(&self.card.traffic)
    }
}

impl Device for Accelerator {
    fn name(&self) -> &str {
        &self.name
    }

    fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::default().with_keeps_values(true)
    }

    fn start(&self) -> Result<()> {
        let (queue, commands) = mpsc::channel::<Command>();
        let serve = move || {
            for command in commands {
                command();
            }
        };
        std::thread::Builder::new()
            .spawn(serve)
            .map_err(|error| Error::Failed(error.to_string()))?;
        *lock(&self.card.queue) = Some(queue);
        Ok(())
    }

    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>> {
        let weight_bytes = program.memory(&Bindings::new())?.constants();
        let allocation = self.card.allocate(program.clone(), weight_bytes);
        Ok(Box::new(AcceleratorInstance {
            card: self.card.clone(),
            program: Mutex::new(Some(allocation)),
        }))
    }

    fn memory_in_use(&self) -> usize {
        self.card.bytes_in_use.load(SeqCst)
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        self.card.enqueue(move |card| {
            let uploaded = card.upload(&value);
            done.finish(uploaded.map(|tensor| card.store(tensor)));
        });
    }

    fn download(&self, value: &Resident, done: Done<Value>) {
        let tensor = self.card.read(value);
        self.card
            .enqueue(move |card| done.finish(tensor.and_then(|tensor| card.download(&tensor))));
    }

    fn reaches(&self, peer: &dyn Device) -> bool {
        (peer as &dyn Any).is::<Self>()
    }

    fn copy_from_peer(&self, peer: &dyn Device, value: &Resident, done: Done<Resident>) {
        let tensor = match (peer as &dyn Any).downcast_ref::<Self>() {
            Some(peer) => peer.card.read(value),
            None => Err(Error::Failed("that is no peer".into())),
        };
        self.card.enqueue(move |card| {
            lock(&card.traffic).from_peers += 1;
            let copy = tensor.and_then(|tensor| deep_copy(&tensor));
            done.finish(copy.map(|tensor| card.store(tensor)));
        });
    }
}

impl std::fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Accelerator").field(&self.name).finish()
    }
}

struct AcceleratorInstance {
    card: Arc<Card>,
    program: Mutex<Option<Allocation<Arc<dyn Program>>>>,
}

impl Instance for AcceleratorInstance {
    fn run(&self, mut job: Job) {
        let program = match &*lock(&self.program) {
            Some(allocation) => allocation.contents.clone(),
            // It has been evicted. Dropping the job reports a failure.
            None => return,
        };
        self.card.enqueue(move |card| {
            let started = Instant::now();
            let result = card.run(program, &mut job);
            job.report_busy_time(started.elapsed());
            job.finish(result);
        });
    }

    fn evict(&self) {
        lock(&self.program).take();
    }
}

/// Restricts a backend to graphs whose inputs have fixed shapes.
struct FixedShapes(Arc<dyn Backend>);

impl Backend for FixedShapes {
    fn name(&self) -> &str {
        "accelerator"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        self.0.supports(graph, node)
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
        // Without bindings, an input's size can be computed only if its shape is fixed.
        for port in graph.signature().inputs() {
            port.ty()
                .tensor()?
                .bytes(&Bindings::new())
                .map_err(|error| Error::Unsupported(error.to_string()))?;
        }
        self.0
            .compile(graph, &options.clone().with_parallel(&Serial))
    }

    fn estimate_memory(&self, graph: &Graph, options: &CompileOptions<'_>) -> Result<Memory> {
        self.0.estimate_memory(graph, options)
    }

    fn wants_fixed_shapes(&self) -> bool {
        true
    }
}
