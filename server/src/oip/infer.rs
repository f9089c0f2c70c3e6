//! One inference, between being read and being written.

use std::collections::HashSet;

use bytes::Bytes;
use tindra::{Context, Tensor};
use tindra_text::TextModel;

use super::classification::classify;
use super::datatype;
use crate::failure::{Answer, Failure, require};
use crate::net::Arrival;
use crate::repository::ServedModel;
use crate::repository::interface::{ANY, ServedPort};
use crate::schedule::Schedule;
use crate::statistics::Record;

/// Parameters that would change a request's meaning, and that Tindra lacks.
pub(crate) const SEQUENCES: &str = "sequence_id is not supported: models keep no state";
pub(crate) const SHARED_MEMORY: &str = "shared_memory_region is not supported";

pub(crate) struct InferRequest {
    pub(crate) id: String,
    pub(crate) schedule: Schedule,
    pub(crate) inputs: Vec<(String, Tensor)>,
    /// If there are none, all are wanted.
    pub(crate) outputs: Vec<WantedOutput>,
    /// Whether outputs that do not say otherwise are wanted as bytes.
    pub(crate) wants_binary: bool,
}

pub(crate) struct WantedOutput {
    pub(crate) name: String,
    /// How many of its best classes are wanted in its place, if any.
    pub(crate) classes: usize,
    pub(crate) is_binary: bool,
}

/// A request that has run.
pub(crate) struct Finished {
    pub(crate) id: String,
    /// Each with its position among the model's outputs.
    outputs: Vec<(WantedOutput, usize, Tensor)>,
    /// The positions of those that are maps, with their keys, which label their columns.
    keys: Vec<(usize, Vec<String>)>,
}

pub(crate) struct Output {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) content: Content,
    pub(crate) is_binary: bool,
}

pub(crate) enum Content {
    Numbers(Tensor),
    Texts(Vec<String>),
}

struct TensorBytes(Tensor);

impl AsRef<[u8]> for TensorBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Content {
    pub(crate) fn datatype(&self) -> &'static str {
        match self {
            Self::Numbers(tensor) => datatype::name(tensor.dtype()).unwrap_or_default(),
            Self::Texts(_) => "BYTES",
        }
    }

    /// Numbers in little-endian order, or each text after its length.
    pub(crate) fn into_bytes(self) -> Bytes {
        match self {
            Self::Numbers(tensor) => Bytes::from_owner(TensorBytes(tensor)),
            Self::Texts(texts) => {
                let mut bytes = Vec::new();
                for text in texts {
                    bytes.extend((text.len() as u32).to_le_bytes());
                    bytes.extend(text.as_bytes());
                }
                bytes.into()
            }
        }
    }
}

/// Runs a request. Dropping the future cancels it.
pub(crate) async fn run(
    served: &ServedModel,
    request: InferRequest,
    arrival: &Arrival,
    record: &mut Record,
) -> Answer<Finished> {
    require!(
        !matches!(served.text, Some(TextModel::Generator(_))),
        "the model generates text, at /v1/completions; to run it on tensors, give it a config.pbtxt"
    );
    let wanted = wanted_outputs(served, request.outputs, request.wants_binary)?;
    let first_size = |(_, tensor): &(String, Tensor)| tensor.shape().first().copied();
    let first_input = request.inputs.first().filter(|_| has_rows(served));
    let rows = first_input.and_then(first_size).unwrap_or(1);
    let mut context = Context::new();
    for (name, tensor) in request.inputs {
        let tensor = served.interface.take_input(&name, tensor)?;
        let earlier = context.set_input(&name, tensor);
        require!(earlier.is_none(), "input {name:?} is given twice");
    }

    let admitted = served.admit(request.schedule, arrival.time)?;
    let mut options = admitted.options.clone();
    if wanted.len() < served.model.outputs().len() {
        options = options.with_fetch(wanted.iter().map(|(output, _)| &output.name));
    }
    let running = async { Ok::<_, Failure>(served.model.submit(context, &options)?.await) };
    let context = record.run(rows, running).await?.into_result()?;

    let mut outputs = Vec::with_capacity(wanted.len());
    let mut keys = Vec::new();
    for (output, position) in wanted {
        let value = context.output(&output.name)?;
        let tensor = match value.map() {
            Ok(maps) => {
                keys.push((position, key_names(maps.keys())?));
                maps.values().clone()
            }
            Err(_) => value.tensor()?.clone(),
        };
        arrival.charge.keep_answer(tensor.bytes().len())?;
        outputs.push((output, position, tensor));
    }
    let id = request.id;
    Ok(Finished { id, outputs, keys })
}

fn key_names(keys: &Tensor) -> Answer<Vec<String>> {
    Ok(match keys.strings() {
        Ok(strings) => strings.map(str::to_owned).collect(),
        Err(_) => keys.to_ints()?.iter().map(i64::to_string).collect(),
    })
}

/// Whether the first axis of its tensors counts rows. A configuration says so, and otherwise an
/// input whose first size may be any.
fn has_rows(served: &ServedModel) -> bool {
    let is_open = |port: &ServedPort| port.dims.as_ref().is_some_and(|x| x.first() == Some(&ANY));
    match served.config {
        Some(_) => served.interface.most_rows > 0,
        None => served.interface.inputs.first().is_some_and(is_open),
    }
}

/// Each with its position among the model's outputs.
fn wanted_outputs(
    served: &ServedModel,
    listed: Vec<WantedOutput>,
    is_binary: bool,
) -> Answer<Vec<(WantedOutput, usize)>> {
    let ports = &served.interface.outputs;
    if listed.is_empty() {
        let whole = |port: &ServedPort| WantedOutput {
            name: port.name.clone(),
            classes: 0,
            is_binary,
        };
        return Ok(ports.iter().map(whole).zip(0..).collect());
    }
    let mut seen = HashSet::new();
    let locate = |output: WantedOutput| {
        let name = &output.name;
        let Some(position) = ports.iter().position(|port| port.name == *name) else {
            let known = Vec::from_iter(ports.iter().map(|port| &port.name));
            let problem = format!("output {name:?} does not exist; the model gives {known:?}");
            return Err(Failure::invalid(problem));
        };
        require!(seen.insert(position), "output {name:?} is asked for twice");
        Ok((output, position))
    };
    listed.into_iter().map(locate).collect()
}

impl Finished {
    /// Whether writing it would hold a thread for more than about 0.2 ms.
    pub(crate) fn is_long_to_write(&self) -> bool {
        let cost = |(wanted, _, tensor): &(WantedOutput, usize, Tensor)| {
            if wanted.is_binary && wanted.classes == 0 {
                tensor.bytes().len()
            } else {
                tensor.len() * 256
            }
        };
        self.outputs.iter().map(cost).sum::<usize>() > 1 << 20
    }

    /// The outputs as clients see them.
    pub(crate) fn take_outputs(&mut self, served: &ServedModel) -> Answer<Vec<Output>> {
        let mut outputs = Vec::with_capacity(self.outputs.len());
        for (wanted, position, tensor) in self.outputs.drain(..) {
            let port = &served.interface.outputs[position];
            let tensor = port.give_output(tensor)?;
            let (shape, content) = if wanted.classes == 0 {
                (tensor.shape().to_vec(), Content::Numbers(tensor))
            } else {
                let keys = self.keys.iter().find(|(own, _)| *own == position);
                let labels = keys.map_or(&port.labels, |(_, keys)| keys);
                let classes = classify(&tensor, wanted.classes, has_rows(served), labels);
                let (shape, texts) = classes
                    .map_err(|failure| failure.at(format_args!("output {:?}", port.name)))?;
                (shape, Content::Texts(texts))
            };
            outputs.push(Output {
                name: wanted.name,
                shape,
                content,
                is_binary: wanted.is_binary,
            });
        }
        Ok(outputs)
    }
}
