//! A request's inputs and outputs, and checking them against a network.

use std::collections::HashMap;
use std::sync::Arc;

use tindra_ir::{Bindings, Port, Signature, Type, Value};

use crate::{Error, Result, RunOptions};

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

    fn output(&self, name: &str) -> Result<usize> {
        let unknown = || {
            no_output(
                name,
                format!(
                    "does not exist; the model gives {}",
                    list(self.signature.outputs())
                ),
            )
        };
        self.outputs.get(name).copied().ok_or_else(unknown)
    }
}

fn no_output(name: &str, problem: impl Into<String>) -> Error {
    Error::NoOutput {
        name: name.to_owned(),
        problem: problem.into(),
    }
}

fn list(ports: &[Port]) -> String {
    let names: Vec<_> = ports.iter().take(NAMES_SHOWN).map(Port::name).collect();
    format!(
        "{names:?}{}",
        if ports.len() > NAMES_SHOWN {
            " and more"
        } else {
            ""
        }
    )
}

/// What a request wants of one output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    Nothing,
    Run,
    Fetch,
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
    pub(crate) wants: Vec<Want>,
    pub(crate) outputs: Vec<Value>,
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
        let ports = self
            .ports
            .iter()
            .filter(|_| self.succeeded)
            .flat_map(|ports| ports.signature.outputs());
        let all = ports.zip(&self.outputs).zip(&self.wants);
        all.filter(|(_, want)| **want == Want::Fetch)
            .map(|((port, value), _)| (port.name(), value))
    }

    fn fetched(&self, name: &str) -> Result<usize> {
        let ports = self.ports.as_ref().filter(|_| self.succeeded);
        let at = ports
            .ok_or_else(|| no_output(name, "is not there: the last request did not succeed"))?
            .output(name)?;
        if self.wants[at] == Want::Fetch {
            Ok(at)
        } else {
            Err(no_output(name, "was not fetched"))
        }
    }

    /// Checks the inputs by name, type and shape, and the names of the outputs that `options` asks
    /// for.
    pub(crate) fn bind(&mut self, ports: &Arc<Ports>, options: &RunOptions) -> Result<()> {
        let signature = &ports.signature;
        if !self
            .ports
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(last, ports))
        {
            self.ports = Some(ports.clone());
            self.outputs.clear();
            self.outputs.resize(signature.outputs().len(), Value::None);
        }
        self.wants.clear();
        self.wants.resize(
            self.outputs.len(),
            if options.fetch.is_some() {
                Want::Nothing
            } else {
                Want::Fetch
            },
        );
        for name in &options.also_run {
            let want = &mut self.wants[ports.output(name)?];
            *want = if *want == Want::Fetch {
                Want::Fetch
            } else {
                Want::Run
            };
        }
        for name in options.fetch.iter().flatten() {
            self.wants[ports.output(name)?] = Want::Fetch;
        }
        self.order_inputs(signature)?;
        Ok(signature.bind(&self.bound_inputs, &mut self.sizes)?)
    }

    fn order_inputs(&mut self, signature: &Signature) -> Result<()> {
        let (mut found, mut missing) = (0, None);
        for port in signature.inputs() {
            let value = self.inputs.get(port.name());
            found += usize::from(value.is_some());
            if value.is_none() && !matches!(port.ty(), Type::Optional(_)) {
                missing.get_or_insert(port);
            }
            self.bound_inputs
                .push(value.cloned().unwrap_or(Value::None));
        }
        // A misspelt name is both unknown and missing, and reporting the unknown one shows both.
        if found < self.inputs.len() {
            return Err(self.refuse_extra_input(signature));
        }
        missing.map_or(Ok(()), |port| {
            let problem = format!("is missing; the model takes {}", port.ty());
            Err(Error::input(port.name(), problem))
        })
    }

    fn refuse_extra_input(&self, signature: &Signature) -> Error {
        let mut extra: std::collections::BTreeSet<&str> =
            self.inputs.keys().map(|name| &**name).collect();
        signature
            .inputs()
            .iter()
            .for_each(|port| _ = extra.remove(port.name()));
        let folded: Vec<_> = signature
            .folded_inputs()
            .filter(|name| extra.remove(name))
            .collect();
        match extra.first() {
            Some(&name) => {
                let problem = format!(
                    "does not exist; the model takes {}",
                    list(signature.inputs())
                );
                Error::input(name, problem)
            }
            None => Error::FoldedInput(folded.first().copied().unwrap_or_default().to_owned()),
        }
    }

    /// Makes it the caller's again.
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
