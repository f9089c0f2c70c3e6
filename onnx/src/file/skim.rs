//! Copies a model's protobuf without its weights. This walks only the framing of the messages that
//! lead to tensors, and puts a [`Span`] in place of each long run of tensor bytes. The copy is then
//! decoded as usual.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::messages::{Content, MessageKind};
use super::source::Source;
use crate::ModelLimits;
use crate::error::{Error, Result};
use crate::proto::{RAW_DATA_FIELD, Span};

/// Shorter runs cost less to copy than to come back for.
pub const SHORTEST_SKIPPED: u64 = 1025;
const BUFFER_BYTES: u64 = 8192;
const FLOAT_DATA_FIELD: u32 = 4;
/// The field of a tensor that holds its [`Span`]. It has the highest number that protobuf allows.
const SPAN_FIELD: u32 = 536_870_911;
/// Lengths are written at this width, so that they can be filled in afterwards.
const LENGTH_BYTES: usize = 8;

/// Protobuf's wire types, which the lowest three bits of a field's key hold.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const START_GROUP: u64 = 3;
const END_GROUP: u64 = 4;
const FIXED_32: u64 = 5;

/// The message in a field, if that counts towards the limit on messages.
fn counted_message(outer: MessageKind, number: u32) -> Option<MessageKind> {
    match outer.content(number.into()) {
        Content::Message(inner) if outer == MessageKind::Graph || inner.leads_to_weights() => {
            Some(inner)
        }
        _ => None,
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
    /// The bytes of the source from `buffer_start` on.
    buffer: Vec<u8>,
    buffer_start: u64,
    /// The result so far.
    copy: Vec<u8>,
    /// How many messages have been met, to be held against the limit.
    messages: usize,
}

pub fn skim(source: &Source, limits: &ModelLimits) -> Result<Vec<u8>> {
    let mut skimmer = Skimmer {
        source,
        limits,
        buffer: Vec::new(),
        buffer_start: 0,
        copy: Vec::new(),
        messages: 0,
    };
    skimmer.message(MessageKind::Model, 0, source.length, 0)?;
    Ok(skimmer.copy)
}

fn read(source: &Source, at: u64, into: &mut [u8]) -> Result<()> {
    source
        .bytes
        .read_at(at, into)
        .map_err(|error| Error::read("the model", &error))
}

/// Writes a number so that it fills `into`: seven bits to a byte, with the high bit set in all
/// bytes but the last.
fn write_padded_varint(value: u64, into: &mut [u8]) {
    let last = into.len() - 1;
    for (k, byte) in into.iter_mut().enumerate() {
        let digits = (value >> (7 * k)) as u8 & 0x7f;
        *byte = if k < last { digits | 0x80 } else { digits };
    }
}

impl Skimmer<'_> {
    /// The bytes from `at` on that are at hand; at least one, since `at` lies inside the file.
    fn buffered_from(&mut self, at: u64) -> Result<&[u8]> {
        let buffered = self.buffer_start..self.buffer_start + self.buffer.len() as u64;
        if !buffered.contains(&at) {
            let length = BUFFER_BYTES.min(self.source.length - at);
            self.buffer.resize(length as usize, 0);
            self.buffer_start = at;
            read(self.source, at, &mut self.buffer)?;
        }
        Ok(&self.buffer[(at - self.buffer_start) as usize..])
    }

    fn overrun(&self, at: u64, end: u64) -> Error {
        Error::NotOnnx(if end == self.source.length {
            format!(
                "it is cut off or damaged: the field at byte {at} runs past its end, at byte {end}"
            )
        } else {
            format!("it is damaged: the field at byte {at} runs past the message that holds it")
        })
    }

    /// Reads a number, and moves `at` past it.
    fn varint(&mut self, at: &mut u64, end: u64) -> Result<u64> {
        let start = *at;
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            if *at == end {
                return Err(self.overrun(start, end));
            }
            let byte = self.buffered_from(*at)?[0];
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

    /// Finds the bounds of the field at `start`, within a message that reaches to `end`.
    fn field(&mut self, start: u64, end: u64) -> Result<Field> {
        let mut at = start;
        let key = self.varint(&mut at, end)?;
        let number = u32::try_from(key >> 3).unwrap_or(0);
        let wire_type = key & 7;
        // Fields are numbered from 1.
        let length = match (number, wire_type) {
            (1.., VARINT) => {
                self.varint(&mut at, end)?;
                0
            }
            (1.., FIXED_64) => 8,
            (1.., LENGTH_DELIMITED) => self.varint(&mut at, end)?,
            // The decoder skips a group as an unknown field.
            (1.., START_GROUP | END_GROUP) => 0,
            (1.., FIXED_32) => 4,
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
            payload: (wire_type == LENGTH_DELIMITED).then_some(at),
            end: at + length,
        })
    }

    /// Copies a field as it is.
    fn keep(&mut self, field: &Field) -> Result<()> {
        let length = usize::try_from(field.end - field.start).unwrap_or(usize::MAX);
        self.copy
            .try_reserve(length)
            .map_err(|_| Error::TooLarge(format!("cannot allocate {length} bytes")))?;
        if self.buffered_from(field.start)?.len() >= length {
            let offset = (field.start - self.buffer_start) as usize;
            self.copy
                .extend_from_slice(&self.buffer[offset..][..length]);
            return Ok(());
        }
        let copied = self.copy.len();
        self.copy.resize(copied + length, 0);
        read(self.source, field.start, &mut self.copy[copied..])
    }

    /// Where a tensor's field of elements starts, if it is long and can be used as it lies.
    fn skippable(&mut self, mut at: u64, end: u64) -> Result<Option<u64>> {
        let mut elements = None;
        while at < end {
            let field = self.field(at, end)?;
            at = field.end;
            if matches!(field.number, FLOAT_DATA_FIELD | RAW_DATA_FIELD) {
                // Elements that are spread over several fields are no single run of bytes.
                if elements.is_some() {
                    return Ok(None);
                }
                elements = Some(field);
            }
        }
        if let Some(field) = elements
            && let Some(payload) = field.payload
            && field.end - payload >= SHORTEST_SKIPPED
        {
            return Ok(Some(field.start));
        }
        Ok(None)
    }

    /// Copies the fields from `at` to `end`. `graphs` counts the graphs that they lie within.
    fn message(&mut self, kind: MessageKind, mut at: u64, end: u64, graphs: usize) -> Result<()> {
        // The main graph does not count as nested.
        self.limits.check_nesting(graphs.saturating_sub(1))?;
        let skippable = if kind == MessageKind::Tensor {
            self.skippable(at, end)?
        } else {
            None
        };
        while at < end {
            let field = self.field(at, end)?;
            at = field.end;
            let inner = counted_message(kind, field.number);
            self.messages += usize::from(inner.is_some());
            self.limits.check_messages(self.messages)?;
            match (field.payload, inner) {
                (Some(payload), _) if skippable == Some(field.start) => {
                    self.write_span(payload, field.end)
                }
                (Some(payload), Some(inner)) if inner.leads_to_weights() => {
                    encode_key(field.number, WireType::LengthDelimited, &mut self.copy);
                    // The copy's length is known only afterwards, so leave room for it.
                    let length_at = self.copy.len();
                    let body_at = length_at + LENGTH_BYTES;
                    self.copy.resize(body_at, 0);
                    let graphs = graphs + usize::from(inner == MessageKind::Graph);
                    self.message(inner, payload, field.end, graphs)?;
                    let length = (self.copy.len() - body_at) as u64;
                    write_padded_varint(length, &mut self.copy[length_at..body_at]);
                }
                // A file must not bring spans of its own.
                _ if field.number == SPAN_FIELD => {}
                _ => self.keep(&field)?,
            }
        }
        Ok(())
    }

    fn write_span(&mut self, start: u64, end: u64) {
        let span = Span {
            offset: start,
            length: end - start,
        };
        let encoded = span.encode_to_vec();
        encode_key(SPAN_FIELD, WireType::LengthDelimited, &mut self.copy);
        encode_varint(encoded.len() as u64, &mut self.copy);
        self.copy.extend(encoded);
    }
}
