//! Copies a model's protobuf without its weights. This walks only the framing of the messages that
//! lead to tensors, and puts a [`Span`] in place of each long run of tensor bytes. The copy is then
//! decoded as usual.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::source::Source;
use crate::ModelLimits;
use crate::error::{Error, Result};
use crate::proto::{RAW_DATA_FIELD, Span};

/// Shorter runs cost less to copy than to come back for.
const SHORTEST_SKIPPED: u64 = 1025;
const WINDOW: u64 = 8192;
const FLOAT_DATA: u32 = 4;
const SKIPPED: u32 = 536_870_911;
/// Lengths are written at this width, so that they can be filled in afterwards.
const LENGTH_BYTES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    /// A message that holds no weights, and is only counted.
    Other,
}

impl Kind {
    fn of_field(self, number: u32) -> Option<Self> {
        match (self, number) {
            (Self::Model, 7) | (Self::Attribute, 6) => Some(Self::Graph),
            (Self::Model, 25) => Some(Self::Function),
            (Self::Graph, 1) | (Self::Function, 7) => Some(Self::Node),
            (Self::Node, 5) | (Self::Function, 11) => Some(Self::Attribute),
            (Self::Graph | Self::Attribute, 5) => Some(Self::Tensor),
            (Self::Graph, 11 | 12 | 15) => Some(Self::Other),
            _ => None,
        }
    }
}

/// One field: its key starts at `start`, and the payload of a length-delimited one at `payload`.
struct Field {
    number: u32,
    start: u64,
    payload: Option<u64>,
    end: u64,
}

struct Skimmer<'a> {
    source: &'a Source,
    limits: &'a ModelLimits,
    window: Vec<u8>,
    window_start: u64,
    copy: Vec<u8>,
    messages: usize,
}

pub fn skim(source: &Source, limits: &ModelLimits) -> Result<Vec<u8>> {
    let mut skimmer = Skimmer {
        source,
        limits,
        window: Vec::new(),
        window_start: 0,
        copy: Vec::new(),
        messages: 0,
    };
    skimmer.message(Kind::Model, 0, source.length, 0)?;
    Ok(skimmer.copy)
}

fn read(source: &Source, at: u64, into: &mut [u8]) -> Result<()> {
    source
        .bytes
        .read_at(at, into)
        .map_err(|error| Error::read("the model", &error))
}

impl Skimmer<'_> {
    /// The bytes from `at` on that are at hand; at least one, since `at` lies inside the file.
    fn ahead(&mut self, at: u64) -> Result<&[u8]> {
        if !(self.window_start..self.window_start + self.window.len() as u64).contains(&at) {
            self.window
                .resize(WINDOW.min(self.source.length - at) as usize, 0);
            self.window_start = at;
            read(self.source, at, &mut self.window)?;
        }
        Ok(&self.window[(at - self.window_start) as usize..])
    }

    fn overrun(&self, at: u64, end: u64) -> Error {
        Error::NotOnnx(match end == self.source.length {
            true => format!(
                "it is cut off or damaged: the field at byte {at} runs past its end, at byte {end}"
            ),
            false => {
                format!("it is damaged: the field at byte {at} runs past the message that holds it")
            }
        })
    }

    fn varint(&mut self, at: &mut u64, end: u64) -> Result<u64> {
        let (start, mut value) = (*at, 0);
        for shift in (0..64).step_by(7) {
            if *at == end {
                return Err(self.overrun(start, end));
            }
            let byte = self.ahead(*at)?[0];
            *at += 1;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Error::NotOnnx(format!(
            "it is damaged, or no protobuf: the number at byte {start} has no end"
        )))
    }

    fn field(&mut self, start: u64, end: u64) -> Result<Field> {
        let mut at = start;
        let key = self.varint(&mut at, end)?;
        let number = u32::try_from(key >> 3).unwrap_or(0);
        let length = match (number, key & 7) {
            (1.., 0) => self.varint(&mut at, end).map(|_| 0)?,
            (1.., 1) => 8,
            (1.., 2) => self.varint(&mut at, end)?,
            // The marks around a group, which the decoder skips as an unknown field.
            (1.., 3 | 4) => 0,
            (1.., 5) => 4,
            _ => {
                return Err(Error::NotOnnx(format!(
                    "it is damaged, or no protobuf: byte {start} starts no field"
                )));
            }
        };
        if length > end - at {
            return Err(self.overrun(start, end));
        }
        Ok(Field {
            number,
            start,
            payload: (key & 7 == 2).then_some(at),
            end: at + length,
        })
    }

    fn keep(&mut self, field: &Field) -> Result<()> {
        let (old, length) = (
            self.copy.len(),
            usize::try_from(field.end - field.start).unwrap_or(usize::MAX),
        );
        self.copy
            .try_reserve(length)
            .map_err(|_| Error::TooLarge(format!("cannot allocate {length} bytes")))?;
        if self.ahead(field.start)?.len() >= length {
            self.copy.extend_from_slice(
                &self.window[(field.start - self.window_start) as usize..][..length],
            );
            return Ok(());
        }
        self.copy.resize(old + length, 0);
        read(self.source, field.start, &mut self.copy[old..])
    }

    /// The tensor's one field of elements, if it is long and can be used as it lies.
    fn skippable(&mut self, mut at: u64, end: u64) -> Result<Option<u64>> {
        let mut found = None;
        while at < end {
            let field = self.field(at, end)?;
            at = field.end;
            if matches!(field.number, FLOAT_DATA | RAW_DATA_FIELD) && found.replace(field).is_some()
            {
                return Ok(None);
            }
        }
        let is_long = |field: &Field| {
            field
                .payload
                .is_some_and(|payload| field.end - payload >= SHORTEST_SKIPPED)
        };
        Ok(found.filter(is_long).map(|field| field.start))
    }

    fn message(&mut self, kind: Kind, mut at: u64, end: u64, graphs: usize) -> Result<()> {
        self.limits.check_nesting(graphs.saturating_sub(1))?;
        let skippable = if kind == Kind::Tensor {
            self.skippable(at, end)?
        } else {
            None
        };
        while at < end {
            let field = self.field(at, end)?;
            at = field.end;
            let inner = kind.of_field(field.number);
            self.messages += usize::from(inner.is_some());
            self.limits.check_messages(self.messages)?;
            match (field.payload, inner) {
                (Some(offset), _) if skippable == Some(field.start) => {
                    encode_key(SKIPPED, WireType::LengthDelimited, &mut self.copy);
                    let span = Span {
                        offset,
                        length: field.end - offset,
                    }
                    .encode_to_vec();
                    encode_varint(span.len() as u64, &mut self.copy);
                    self.copy.extend(span);
                }
                (Some(payload), Some(inner)) if inner != Kind::Other => {
                    encode_key(field.number, WireType::LengthDelimited, &mut self.copy);
                    let body = self.copy.len() + LENGTH_BYTES;
                    self.copy.resize(body, 0);
                    self.message(
                        inner,
                        payload,
                        field.end,
                        graphs + usize::from(inner == Kind::Graph),
                    )?;
                    let length = (self.copy.len() - body) as u64;
                    for (k, byte) in self.copy[body - LENGTH_BYTES..body].iter_mut().enumerate() {
                        *byte = (length >> (7 * k)) as u8 & 0x7f
                            | if k + 1 < LENGTH_BYTES { 0x80 } else { 0 };
                    }
                }
                _ if field.number == SKIPPED => {}
                _ => self.keep(&field)?,
            }
        }
        Ok(())
    }
}
