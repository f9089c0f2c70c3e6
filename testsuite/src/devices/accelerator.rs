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

#[derive(Default)]
struct Card {
    /// The thread ends when this is dropped.
    queue: Mutex<Option<mpsc::Sender<Command>>>,
    bytes_in_use: Arc<AtomicUsize>,
    traffic: Mutex<Traffic>,
}

/// Something in a card's memory.
struct Block<T> {
    contents: T,
    bytes: usize,
    /// Also tells which card it is on.
    bytes_in_use: Arc<AtomicUsize>,
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        self.bytes_in_use.fetch_sub(self.bytes, SeqCst);
    }
}

fn duplicate(tensor: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_bytes(
        tensor.dtype(),
        tensor.shape(),
        tensor.bytes(),
    )?)
}

impl Card {
    /// A command that cannot be queued is dropped, and its job or callback then reports that.
    fn enqueue(self: &Arc<Self>, command: impl FnOnce(&Self) + Send + 'static) {
        let (card, queue) = (self.clone(), lock(&self.queue).clone());
        if let Some(queue) = queue {
            drop(queue.send(Box::new(move || command(&card))));
        }
    }

    fn allocate<T>(&self, contents: T, bytes: usize) -> Block<T> {
        self.bytes_in_use.fetch_add(bytes, SeqCst);
        Block {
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
        let block = value.record::<Block<Tensor>>()?;
        match Arc::ptr_eq(&block.bytes_in_use, &self.bytes_in_use) {
            true => Ok(block.contents.clone()),
            false => Err(Error::Failed("the value is on another accelerator".into())),
        }
    }

    fn upload(&self, value: &Value) -> Result<Tensor> {
        lock(&self.traffic).uploads += 1;
        duplicate(value.tensor()?)
    }

    fn download(&self, tensor: &Tensor) -> Result<Value> {
        lock(&self.traffic).downloads += 1;
        duplicate(tensor).map(Value::from)
    }

    fn run(&self, program: Arc<dyn Program>, job: &mut Job) -> Result<()> {
        let fetch = |input: &Datum| match input {
            Datum::Host(value) => self.upload(value).map(Value::from),
            Datum::Device(value) => self.read(value).map(Value::from),
        };
        let inputs: Vec<_> = job
            .operands()
            .inputs
            .iter()
            .map(fetch)
            .collect::<Result<_>>()?;
        let mut outputs = vec![Value::None; job.operands().outputs.len()];
        let watch = Watch(job);
        watch.checkpoint()?;
        program.runner().run(
            &inputs,
            &mut outputs,
            &Run::new(&watch).with_memory_limit(job.memory_limit()),
        )?;
        let operands = job.operands();
        for ((value, output), &stays) in outputs
            .into_iter()
            .zip(&mut operands.outputs)
            .zip(&operands.stays)
        {
            let tensor = value.into_tensor()?;
            *output = if stays {
                Datum::Device(self.store(tensor))
            } else {
                Datum::Host(self.download(&tensor)?)
            };
        }
        Ok(())
    }
}

/// One thread, which stops with the job's request.
struct Watch<'a>(&'a Job);

impl Parallel for Watch<'_> {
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
        let thread = std::thread::Builder::new()
            .spawn(move || commands.into_iter().for_each(|command| command()));
        thread.map_err(|error| Error::Failed(error.to_string()))?;
        *lock(&self.card.queue) = Some(queue);
        Ok(())
    }

    fn load(&self, program: &Arc<dyn Program>) -> Result<Box<dyn Instance>> {
        let block = self.card.allocate(
            program.clone(),
            program.memory(&Bindings::new())?.constants(),
        );
        Ok(Box::new(Loaded {
            card: self.card.clone(),
            program: Mutex::new(Some(block)),
        }))
    }

    fn memory_in_use(&self) -> usize {
        self.card.bytes_in_use.load(SeqCst)
    }

    fn upload(&self, value: Value, done: Done<Resident>) {
        self.card
            .enqueue(move |card| done.finish(card.upload(&value).map(|tensor| card.store(tensor))));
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
        let peer = (peer as &dyn Any).downcast_ref::<Self>();
        let tensor = peer
            .ok_or_else(|| Error::Failed("that is no peer".into()))
            .and_then(|peer| peer.card.read(value));
        self.card.enqueue(move |card| {
            lock(&card.traffic).from_peers += 1;
            done.finish(
                tensor
                    .and_then(|tensor| duplicate(&tensor))
                    .map(|tensor| card.store(tensor)),
            );
        });
    }
}

impl std::fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Accelerator").field(&self.name).finish()
    }
}

struct Loaded {
    card: Arc<Card>,
    program: Mutex<Option<Block<Arc<dyn Program>>>>,
}

impl Instance for Loaded {
    fn run(&self, mut job: Job) {
        let Some(program) = lock(&self.program)
            .as_ref()
            .map(|block| block.contents.clone())
        else {
            return;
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

struct FixedShapes(Arc<dyn Backend>);

impl Backend for FixedShapes {
    fn name(&self) -> &str {
        "accelerator"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        self.0.supports(graph, node)
    }

    fn compile(&self, graph: Graph, options: &CompileOptions<'_>) -> Result<Arc<dyn Program>> {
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
