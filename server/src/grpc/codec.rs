//! Protobuf for tonic, with a bound on what decoding may take.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

/// An empty input takes two bytes on the wire and hundreds in memory, so their number is bounded,
/// together with that of sizes and parameters.
const MOST_FIELDS: usize = 1 << 16;
/// The fields of a request that hold its inputs and its outputs.
const TENSOR_FIELDS: [u32; 2] = [5, 6];

pub(crate) struct BoundedCodec<Out, In>(PhantomData<(Out, In)>);

pub(crate) struct BoundedDecoder<In>(PhantomData<In>);

impl<Out, In> Default for BoundedCodec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out, In> Codec for BoundedCodec<Out, In>
where
    Out: Message + Send + 'static,
    In: Message + Default + Send + 'static,
{
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = BoundedDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(PhantomData)
    }
}

impl<In: Message + Default> Decoder for BoundedDecoder<In> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

pub(crate) fn decode<In: Message + Default>(message: bytes::Bytes) -> Result<In, Status> {
    if count_fields(&message, &TENSOR_FIELDS) > MOST_FIELDS {
        let problem = format!("the message has more than {MOST_FIELDS} fields");
        return Err(Status::invalid_argument(problem));
    }
    In::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// The fields of a message and of the `nested` ones in it. It stops beyond the limit, and at any
/// damage, where decoding stops too.
fn count_fields(mut message: &[u8], nested: &[u32]) -> usize {
    let mut count = 0;
    while count <= MOST_FIELDS
        && !message.is_empty()
        && let Ok((number, wire_type)) = decode_key(&mut message)
    {
        count += 1;
        if wire_type == WireType::LengthDelimited && nested.contains(&number) {
            let mut payload = message;
            let length = decode_varint(&mut payload).unwrap_or(0);
            count += count_fields(payload.get(..length as usize).unwrap_or_default(), &[]);
        }
        if skip_field(wire_type, number, &mut message, DecodeContext::default()).is_err() {
            break;
        }
    }
    count
}
