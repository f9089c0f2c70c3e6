//! The protocol's messages, and their other spellings: protobuf's text format and Triton's JSON.

use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

#[allow(clippy::all, missing_docs)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}
pub(crate) use generated::*;

fn descriptor(message_name: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
        let bytes = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
        DescriptorPool::decode(&bytes[..]).expect("the build has checked them")
    });
    let found = POOL.get_message_by_name(&format!("inference.{message_name}"));
    found.expect("callers name the generated messages")
}

/// Reads a `config.pbtxt`. The error names a setting that is not known.
pub(crate) fn parse_config(text: &str) -> Result<ModelConfig, String> {
    let parsed = DynamicMessage::parse_text_format(descriptor("ModelConfig"), &with_colons(text));
    let parsed = parsed.map_err(|error| error.to_string())?;
    parsed.transcode_to().map_err(|error| error.to_string())
}

/// Spells `input [` as `input: [`. The format allows both, and nearly every configuration has the
/// first, but the library reads only the second.
fn with_colons(text: &str) -> String {
    let mut spelled = String::with_capacity(text.len());
    // What ends the string or the comment that the text is in, if any.
    let mut closer = None;
    let mut follows_name = false;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if closer.is_none() && character == '[' && follows_name {
            spelled.push(':');
        }
        spelled.push(character);
        match (closer, character) {
            (Some('"' | '\''), '\\') => spelled.extend(characters.next()),
            (Some(end), _) => closer = closer.filter(|_| character != end),
            (None, '#') => closer = Some('\n'),
            (None, _) if character.is_whitespace() => {}
            (None, _) => {
                follows_name = character.is_alphanumeric();
                closer = Some(character).filter(|&quote| quote == '"' || quote == '\'');
            }
        }
    }
    spelled
}

/// A message as Triton writes it in JSON: every field, under its own name, and numbers as numbers.
pub(crate) fn to_json(message_name: &str, message: &impl Message) -> serde_json::Value {
    let mut dynamic = DynamicMessage::new(descriptor(message_name));
    let copied = dynamic.transcode_from(message);
    copied.expect("callers give a message its own name");
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    let json = dynamic.serialize_with_options(serde_json::value::Serializer, &options);
    json.expect("any message can be JSON")
}
