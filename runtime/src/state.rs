//! Values that last from one run to the next.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use tindra_backend::device::{Device, Resident};
use tindra_ir::{Caches, DType, Port, Tensor, Type, Value};
use tindra_pool::memory::Charge;

use crate::{Error, Result};

/// The values that one run's outputs feed to the next run's inputs, such as a recurrent layer's or
/// a decoder's. A run uses the state of [its context](crate::Context::set_state).
///
/// - Values stay on the devices that computed them, if those can keep values. They count against
///   those devices' memory, and later runs go to the same devices.
/// - A run that fails or is stopped leaves the state as it was.
/// - A clone is a cheap snapshot, to which a caller can go back.
/// - A linked output is fetched only if a request [names it](crate::RunOptions::with_fetch).
///
/// ```
/// use std::sync::Arc;
/// use tindra_interpreter::Interpreter;
/// use tindra_runtime::ir::{Builder, DType, Tensor, TensorType, op::BinaryOp};
/// use tindra_runtime::{Context, Host, LoadOptions, LocalDevice, RunOptions, State};
///
/// let mut builder = Builder::new();
/// let x = builder.input("x", TensorType::scalar(DType::F32))?;
/// let old = builder.input("old", TensorType::scalar(DType::F32))?;
/// let new = builder.binary(BinaryOp::Add, old, x)?;
/// builder.output("new", new)?;
/// let device = LocalDevice::new("main", Arc::new(Interpreter::new()));
/// let host = Host::builder().device(device).build()?;
/// let total = host.add("total", builder.finish()?, &LoadOptions::new())?;
///
/// // The context's own input serves until the state has a value.
/// let inputs = [("x", Tensor::scalar(2f32)), ("old", Tensor::scalar(0f32))];
/// let mut context = Context::from_iter(inputs);
/// context.set_state(State::new([("new", "old")]));
/// total.run(&mut context, &RunOptions::new())?;
/// total.run(&mut context, &RunOptions::new().with_fetch(["new"]))?;
/// assert_eq!(context.output("new")?.tensor()?.as_slice::<f32>()?, [4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct State {
    pub(crate) links: Arc<Links>,
    /// By link. It is empty before the first run.
    pub(crate) values: Vec<HeldValue>,
    streams: Vec<Stream>,
    /// For the values on devices whose memory is limited.
    charges: Arc<Vec<Charge>>,
}

pub(crate) struct Links {
    /// Each is an output and an input.
    pub(crate) names: Vec<(String, String)>,
    by_input: HashMap<String, usize>,
    caches: Option<Caches>,
}

#[derive(Clone)]
pub(crate) enum HeldValue {
    Host(Value),
    Resident(Resident, Residence),
}

/// Where a resident value is, and what it looks like.
#[derive(Clone)]
pub(crate) struct Residence {
    pub(crate) device: Arc<dyn Device>,
    /// `None` for a sequence.
    pub(crate) shape: Option<Vec<usize>>,
}

/// One row of the next run's plan.
#[derive(Clone, Copy, Default)]
struct Stream {
    /// Its position in the caches.
    source: usize,
    length: usize,
}

/// How a run makes a state's streams longer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Growth {
    pub(crate) batch: usize,
    pub(crate) steps: usize,
}

impl State {
    /// A state without values, in which each output feeds the input that it is paired with. The
    /// first run takes those inputs from its context.
    pub fn new(links: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let names = links
            .into_iter()
            .map(|(output, input)| (output.into(), input.into()));
        Self::with_links(names.collect(), None)
    }

    /// An empty state for a graph [with caches](tindra_ir::Graph::with_caches).
    ///
    /// It holds any number of *streams*, each with a length of its own. The rows of a run's batch
    /// continue the first streams, or start new ones. Attention's caches grow in place.
    pub fn for_caches(caches: &Caches) -> Self {
        let names = caches
            .links()
            .map(|(output, input)| (output.into(), input.into()));
        Self::with_links(names.collect(), Some(caches.clone()))
    }

    fn with_links(names: Vec<(String, String)>, caches: Option<Caches>) -> Self {
        let inputs = names.iter().map(|(_, input)| input.clone());
        let by_input = inputs.zip(0..).collect();
        Self {
            links: Arc::new(Links {
                names,
                by_input,
                caches,
            }),
            values: Vec::new(),
            streams: Vec::new(),
            charges: Arc::default(),
        }
    }

    /// The length of each stream. Only a state [for caches](Self::for_caches) has streams.
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        self.streams.iter().map(|stream| stream.length)
    }

    /// Cuts a stream back to at most this length. The next run frees the rest.
    ///
    /// # Errors
    /// If there is no such stream, or the caches [cannot go back](Caches::can_truncate) to any
    /// length but 0.
    pub fn truncate(&mut self, stream: usize, length: usize) -> Result<()> {
        let old = self.stream(stream)?.length;
        let can_truncate = self.links.caches.as_ref().is_some_and(Caches::can_truncate);
        if (1..old).contains(&length) && !can_truncate {
            let problem = "the model's caches sum up their positions, and so cannot be cut back";
            return Err(Error::Settings(problem.into()));
        }
        self.streams[stream].length = old.min(length);
        Ok(())
    }

    /// Replaces the streams by those that are listed, where `None` is a new one. A stream that is
    /// listed twice is copied, and one that is left out is freed by the next run.
    ///
    /// # Errors
    /// If there is no such stream.
    pub fn arrange(&mut self, streams: impl IntoIterator<Item = Option<usize>>) -> Result<()> {
        let find = |index: Option<usize>| index.map_or(Ok(Stream::default()), |at| self.stream(at));
        self.streams = streams.into_iter().map(find).collect::<Result<_>>()?;
        Ok(())
    }

    fn stream(&self, index: usize) -> Result<Stream> {
        self.streams.get(index).copied().ok_or_else(|| {
            let count = self.streams.len();
            Error::Settings(format!("there is no stream {index} in a state of {count}"))
        })
    }

    pub(crate) fn link_to(&self, input: &str) -> Option<usize> {
        self.links.by_input.get(input).copied()
    }

    /// How a run with these inputs makes the streams longer.
    pub(crate) fn growth(&self, inputs: &HashMap<Box<str>, Value>) -> Result<Growth> {
        let Some(caches) = &self.links.caches else {
            return Ok(Growth::default());
        };
        let name = caches.steps_input();
        let tensor = inputs.get(name).and_then(|value| value.tensor().ok());
        // An empty tensor could claim any number of rows.
        let Some(&[batch, steps, ..]) = tensor.filter(|x| !x.is_empty()).map(Tensor::shape) else {
            return Err(Error::input(
                name,
                "must be [batch, steps, ...], and not empty".to_owned(),
            ));
        };
        let length_of = |row: usize| self.streams.get(row).map_or(0, |stream| stream.length);
        if !caches.can_mix_lengths() && (1..batch).any(|row| length_of(row) != length_of(0)) {
            let problem = "continues streams of different lengths, which the model does not allow";
            return Err(Error::input(name, problem.to_owned()));
        }
        Ok(Growth { batch, steps })
    }

    /// What the state gives one of a network's inputs, if anything. A resident value has a
    /// stand-in.
    pub(crate) fn input(&self, port: &Port, growth: Growth) -> Result<Option<Value>> {
        let has_caches = self.links.caches.is_some();
        let Some(link) = self.link_to(port.name()) else {
            let tensor = match port.name() {
                Caches::PLAN if has_caches => self.plan(growth)?,
                Caches::PAST if has_caches => {
                    let longest = self.lengths().take(growth.batch).max().unwrap_or(0);
                    Tensor::zeros(DType::F32, &[0, longest])?
                }
                _ => return Ok(None),
            };
            return Ok(Some(tensor.into()));
        };
        let empty = || match port.ty() {
            &Type::Sequence(dtype) => Value::Sequence(dtype, Arc::default()),
            _ => Value::None,
        };
        Ok(match self.values.get(link) {
            Some(HeldValue::Host(value)) => Some(value.clone()),
            Some(HeldValue::Resident(..)) => Some(empty()),
            None => has_caches.then(empty),
        })
    }

    /// The shape of the resident tensor that feeds an input, if one does.
    pub(crate) fn resident_shape(&self, input: &str) -> Option<&[usize]> {
        match self.values.get(self.link_to(input)?)? {
            HeldValue::Resident(_, residence) => residence.shape.as_deref(),
            HeldValue::Host(_) => None,
        }
    }

    /// The streams, with new ones for the rows of the batch that have none.
    fn streams_for(&self, growth: Growth) -> impl Iterator<Item = Stream> {
        let missing = growth.batch.saturating_sub(self.streams.len());
        let new = std::iter::repeat_n(Stream::default(), missing);
        self.streams.iter().copied().chain(new)
    }

    fn plan(&self, growth: Growth) -> Result<Tensor> {
        let rows = self
            .streams_for(growth)
            .map(|it| [it.source as i64, it.length as i64]);
        let elements: Vec<i64> = rows.flatten().collect();
        Ok(Tensor::from_vec(&[elements.len() / 2, 2], elements)?)
    }

    fn lengths_after(&self, growth: Growth) -> impl Iterator<Item = usize> {
        let added = move |index| {
            if index < growth.batch {
                growth.steps
            } else {
                0
            }
        };
        self.streams_for(growth)
            .enumerate()
            .map(move |(index, it)| it.length + added(index))
    }

    /// The bytes of a link's cache after a run, if it is a cache.
    pub(crate) fn cache_bytes(&self, link: usize, growth: Growth) -> Option<usize> {
        let caches = self.links.caches.as_ref()?;
        let each = self
            .lengths_after(growth)
            .map(|length| caches.bytes_of(link, length));
        Some(each.fold(0, usize::saturating_add))
    }

    /// Takes the values of a run that has succeeded.
    pub(crate) fn advance(&mut self, values: Vec<HeldValue>, charges: Vec<Charge>, growth: Growth) {
        let lengths = self.lengths_after(growth).enumerate();
        self.streams = lengths
            .map(|(source, length)| Stream { source, length })
            .collect();
        self.values = values;
        self.charges = Arc::new(charges);
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("links", &self.links.names)
            .field("lengths", &Vec::from_iter(self.lengths()))
            .finish_non_exhaustive()
    }
}
