//! A request's inputs and outputs, and checking them against a network.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tindra_ir::{Bindings, Port, Signature, Type, Value};

use crate::state::Growth;
use crate::{Error, Result, RunOptions, State};

/// How many names an error lists.
const NAMES_SHOWN: usize = 12;

/// A network's signature, with its outputs indexed by name.
#[derive(Debug)]
pub(crate) struct Ports {
    pub(crate) signature: Arc<Signature>,
    outputs: HashMap<String, usize>,
}

impl Ports {
    pub(crate) fn new(signature: &Signature) -> Self {
        let outputs = signature
            .outputs()
            .iter()
            .enumerate()
            .map(|(at, port)| (port.name().to_owned(), at))
            .collect();
        Self {
            signature: Arc::new(signature.clone()),
            outputs,
        }
    }

    /// The position of the output with this name.
    fn output(&self, name: &str) -> Result<usize> {
        if let Some(&position) = self.outputs.get(name) {
            return Ok(position);
        }
        let known = list_names(self.signature.outputs());
        let problem = format!("does not exist; the model gives {known}");
        Err(no_output(name, problem))
    }
}

fn no_output(name: &str, problem: impl Into<String>) -> Error {
    Error::NoOutput {
        name: name.to_owned(),
        problem: problem.into(),
    }
}

/// The first few names of `ports`, for an error message.
fn list_names(ports: &[Port]) -> String {
    let names: Vec<_> = ports.iter().take(NAMES_SHOWN).map(Port::name).collect();
    if ports.len() > NAMES_SHOWN {
        format!("{names:?} and more")
    } else {
        format!("{names:?}")
    }
}

/// What a request wants of one output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OutputDemand {
    Nothing,
    /// It is computed, but the caller cannot read it.
    Run,
    /// It is computed and returned.
    Fetch,
}

/// The positions, among a network's ports, of one link of a [`State`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct BoundLink {
    pub(crate) input: usize,
    pub(crate) output: usize,
}

/// A request's inputs and outputs. Values go in and come out without being copied.
///
/// A context can be used again, with any network. Its inputs stay until they are set again, and the
/// next run writes into the memory of its outputs, unless something else still shares them.
#[derive(Clone, Debug, Default)]
pub struct Context {
    inputs: HashMap<Box<str>, Value>,
    /// Of the network that was last bound; the lists below are in its order.
    ports: Option<Arc<Ports>>,
    /// Holds the inputs only from binding until they are handed to the executor.
    pub(crate) bound_inputs: Vec<Value>,
    pub(crate) sizes: Bindings,
    pub(crate) demands: Vec<OutputDemand>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) state: Option<State>,
    /// One for each of the state's.
    pub(crate) links: Vec<BoundLink>,
    pub(crate) growth: Growth,
    succeeded: bool,
}

impl Context {
    /// An empty context.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets an input, and returns the value that it had.
    pub fn set_input(&mut self, name: &str, value: impl Into<Value>) -> Option<Value> {
        match self.inputs.get_mut(name) {
            Some(input) => Some(std::mem::replace(input, value.into())),
            None => self.inputs.insert(name.into(), value.into()),
        }
    }

    /// An input, if it is set.
    pub fn input(&self, name: &str) -> Option<&Value> {
        self.inputs.get(name)
    }

    /// An input, to fill in place.
    pub fn input_mut(&mut self, name: &str) -> Option<&mut Value> {
        self.inputs.get_mut(name)
    }

    /// The inputs that are set, in no particular order.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.inputs.iter().map(|(name, value)| (&**name, value))
    }

    /// Unsets an input, and returns it.
    pub fn remove_input(&mut self, name: &str) -> Option<Value> {
        self.inputs.remove(name)
    }

    /// Unsets every input.
    pub fn clear_inputs(&mut self) {
        self.inputs.clear();
    }

    /// Has each run continue from this state, and advance it. Returns the state that it had.
    pub fn set_state(&mut self, state: State) -> Option<State> {
        self.state.replace(state)
    }

    /// The state, if one is set.
    pub fn state(&self) -> Option<&State> {
        self.state.as_ref()
    }

    /// The state, to change between runs.
    pub fn state_mut(&mut self) -> Option<&mut State> {
        self.state.as_mut()
    }

    /// Unsets the state, and returns it.
    pub fn take_state(&mut self) -> Option<State> {
        self.state.take()
    }

    /// An output that the last request fetched.
    ///
    /// # Errors
    /// If that request failed, or fetched no output of this name.
    pub fn output(&self, name: &str) -> Result<&Value> {
        Ok(&self.outputs[self.fetched(name)?])
    }

    /// An output that the last request fetched. Swap in another value to take it: the next run may
    /// reuse that one.
    ///
    /// # Errors
    /// As for [`Self::output`].
    pub fn output_mut(&mut self, name: &str) -> Result<&mut Value> {
        let at = self.fetched(name)?;
        Ok(&mut self.outputs[at])
    }

    /// The outputs that the last request fetched, in the network's order. There are none if it
    /// failed.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, &Value)> {
        let ports = match &self.ports {
            Some(ports) if self.succeeded => ports.signature.outputs(),
            _ => &[],
        };
        ports
            .iter()
            .zip(&self.outputs)
            .zip(&self.demands)
            .filter(|(_, demand)| **demand == OutputDemand::Fetch)
            .map(|((port, value), _)| (port.name(), value))
    }

    /// The position of an output, if the last request succeeded and fetched it.
    fn fetched(&self, name: &str) -> Result<usize> {
        let ports = match &self.ports {
            Some(ports) if self.succeeded => ports,
            _ => {
                let problem = "is not there: the last request did not succeed";
                return Err(no_output(name, problem));
            }
        };
        let position = ports.output(name)?;
        if self.demands[position] != OutputDemand::Fetch {
            return Err(no_output(name, "was not fetched"));
        }
        Ok(position)
    }

    /// Checks the inputs by name, type and shape, and the names of the outputs that `options` asks
    /// for.
    pub(crate) fn bind(&mut self, ports: &Arc<Ports>, options: &RunOptions) -> Result<()> {
        let signature = &ports.signature;
        // Earlier outputs are kept for their memory, but only with the same version of a network.
        let is_same_version = self
            .ports
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(last, ports));
        if !is_same_version {
            self.ports = Some(ports.clone());
            self.outputs.clear();
            self.outputs.resize(signature.outputs().len(), Value::None);
        }
        self.set_demands(ports, options)?;
        self.bind_state(ports, options)?;
        self.order_inputs(signature)?;
        let mut shapes = Vec::new();
        if let Some(state) = &self.state {
            shapes.extend(
                signature
                    .inputs()
                    .iter()
                    .map(|port| state.resident_shape(port.name())),
            );
        }
        Ok(signature.bind_with_shapes(&self.bound_inputs, &shapes, &mut self.sizes)?)
    }

    /// Finds the ports that the state links, and has their outputs computed.
    fn bind_state(&mut self, ports: &Ports, options: &RunOptions) -> Result<()> {
        self.links.clear();
        let Some(state) = &self.state else {
            return Ok(());
        };
        let signature = &ports.signature;
        let mut inputs = vec![None; state.links.names.len()];
        for (position, port) in signature.inputs().iter().enumerate() {
            if let Some(link) = state.link_to(port.name()) {
                inputs[link] = Some(position);
            }
        }
        let mut is_linked = vec![false; signature.outputs().len()];
        for ((output_name, input_name), input) in state.links.names.iter().zip(inputs) {
            let output = ports.output(output_name)?;
            let is_first_link = !std::mem::replace(&mut is_linked[output], true);
            let Some(input) = input.filter(|_| is_first_link) else {
                let known = list_names(signature.inputs());
                let problem =
                    format!("does not exist, or is linked twice; the model takes {known}");
                return Err(Error::input(input_name, problem));
            };
            let (given, taken) = (
                signature.outputs()[output].ty(),
                signature.inputs()[input].ty(),
            );
            if given.dtype() != taken.dtype() {
                let problem =
                    format!("is {taken}, but is linked to {output_name:?}, which is {given}");
                return Err(Error::input(input_name, problem));
            }
            if options.fetch.is_none() || self.demands[output] == OutputDemand::Nothing {
                self.demands[output] = OutputDemand::Run;
            }
            self.links.push(BoundLink { input, output });
        }
        self.growth = state.growth(&self.inputs)?;
        Ok(())
    }

    /// A context that is ready to run, from inputs in the network's order.
    pub(crate) fn bound(
        ports: &Arc<Ports>,
        inputs: Vec<Value>,
        demands: &[OutputDemand],
    ) -> Result<Self> {
        let mut sizes = Bindings::new();
        ports.signature.bind(&inputs, &mut sizes)?;
        Ok(Self {
            ports: Some(ports.clone()),
            bound_inputs: inputs,
            sizes,
            demands: demands.to_vec(),
            outputs: vec![Value::None; demands.len()],
            ..Self::default()
        })
    }

    /// Checks a request against a graph that is not loaded, and gives the sizes of its symbols.
    #[doc(hidden)]
    pub fn check(&self, signature: &Signature, options: &RunOptions) -> Result<Bindings> {
        let mut trial: Self = self.inputs().map(|(name, x)| (name, x.clone())).collect();
        trial.state.clone_from(&self.state);
        trial.bind(&Arc::new(Ports::new(signature)), options)?;
        Ok(trial.sizes)
    }

    /// Notes what the request wants of each output. Unless it lists some, it fetches all.
    fn set_demands(&mut self, ports: &Ports, options: &RunOptions) -> Result<()> {
        let unlisted = match options.fetch {
            Some(_) => OutputDemand::Nothing,
            None => OutputDemand::Fetch,
        };
        self.demands.clear();
        self.demands.resize(self.outputs.len(), unlisted);
        for name in &options.also_run {
            let demand = &mut self.demands[ports.output(name)?];
            if *demand == OutputDemand::Nothing {
                *demand = OutputDemand::Run;
            }
        }
        for name in options.fetch.iter().flatten() {
            self.demands[ports.output(name)?] = OutputDemand::Fetch;
        }
        Ok(())
    }

    /// Lists the inputs in the signature's order. Fails if one is unknown or missing.
    fn order_inputs(&mut self, signature: &Signature) -> Result<()> {
        let mut found = 0;
        let mut first_missing = None;
        for port in signature.inputs() {
            let own = self.inputs.get(port.name());
            found += usize::from(own.is_some());
            let carried = match &self.state {
                Some(state) => state.input(port, self.growth)?,
                None => None,
            };
            let value = carried.or_else(|| own.cloned());
            if value.is_none() && !matches!(port.ty(), Type::Optional(_)) {
                first_missing.get_or_insert(port);
            }
            self.bound_inputs.push(value.unwrap_or(Value::None));
        }
        // A misspelt name is both unknown and missing, and reporting the unknown one shows both.
        if found < self.inputs.len() {
            return Err(self.refuse_extra_input(signature));
        }
        if let Some(port) = first_missing {
            let problem = format!("is missing; the model takes {}", port.ty());
            return Err(Error::input(port.name(), problem));
        }
        Ok(())
    }

    /// The error for a context with inputs that the network does not take. It names one that is
    /// unknown if there is any, and otherwise one that was folded into a constant.
    fn refuse_extra_input(&self, signature: &Signature) -> Error {
        let mut extra: BTreeSet<&str> = self.inputs.keys().map(|name| &**name).collect();
        for port in signature.inputs() {
            extra.remove(port.name());
        }
        let first_folded = signature.folded_inputs().find(|name| extra.contains(name));
        for name in signature.folded_inputs() {
            extra.remove(name);
        }
        if let Some(&unknown) = extra.first() {
            let known = list_names(signature.inputs());
            return Error::input(unknown, format!("does not exist; the model takes {known}"));
        }
        Error::FoldedInput(first_folded.unwrap_or_default().to_owned())
    }

    /// Records how the request ended, before the context goes back to the caller.
    pub(crate) fn settle(&mut self, succeeded: bool) {
        self.bound_inputs.clear();
        self.succeeded = succeeded;
    }
}

impl<N: AsRef<str>, V: Into<Value>> FromIterator<(N, V)> for Context {
    /// A context with these inputs.
    fn from_iter<I: IntoIterator<Item = (N, V)>>(inputs: I) -> Self {
        let inputs = inputs
            .into_iter()
            .map(|(name, value)| (name.as_ref().into(), value.into()))
            .collect();
        Self {
            inputs,
            ..Self::default()
        }
    }
}
