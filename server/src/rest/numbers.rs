//! A tensor's elements in JSON.
//!
//! They are read straight into the tensor, each from its own digits, so that none is rounded twice
//! and none takes more memory than its type. Triton and Python write `NaN`, `Infinity` and
//! `-Infinity` bare, which JSON does not allow, so those are read and written too.

use std::str::FromStr;

use serde::Serialize;
use serde::de::IgnoredAny;
use tindra::ir::Element;
use tindra::{DType, Tensor, bf16, f16};

use crate::failure::{Answer, Failure, require};
use crate::net::budget::Charge;
use crate::oip::datatype::{self, Declaration, MOST_AXES};

const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The same JSON with each bare [`NOT_FINITE`] number in quotes, if it has any.
pub(super) fn quote_not_finite(json: &[u8]) -> Option<Vec<u8>> {
    let mut quoted = Vec::new();
    let mut copied = 0;
    let mut at = 0;
    let mut is_in_string = false;
    while let Some(&byte) = json.get(at) {
        let starts_here = |word: &&&str| json[at..].starts_with(word.as_bytes());
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => at += 1,
            b'N' | b'I' | b'-' if !is_in_string => {
                if let Some(word) = NOT_FINITE.iter().find(starts_here) {
                    for piece in [&json[copied..at], b"\"", word.as_bytes(), b"\""] {
                        quoted.extend(piece);
                    }
                    copied = at + word.len();
                    at = copied - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    (copied > 0).then(|| [&quoted, &json[copied..]].concat())
}

/// Reads `data`, which is valid JSON: the elements in row-major order, flat or nested.
pub(super) fn read(data: &str, declared: &Declaration, charge: &Charge) -> Answer<Tensor> {
    // Each element but the last takes two bytes at least, so a shape alone claims no memory.
    require!(
        declared.elements() <= data.len().div_ceil(2),
        "the shape {:?} needs {} elements, but there are fewer",
        declared.shape,
        declared.elements()
    );
    charge.add(declared.bytes)?;
    match declared.dtype {
        DType::String => {
            charge.add(data.len() + declared.elements() * size_of::<String>())?;
            let texts = elements(data, declared, |token| {
                serde_json::from_str::<String>(token).ok()
            })?;
            Ok(Tensor::from_strings(&declared.shape, texts)?)
        }
        DType::Bool => fill(data, declared, boolean),
        DType::U8 => fill(data, declared, integer::<u8>),
        DType::U16 => fill(data, declared, integer::<u16>),
        DType::U32 => fill(data, declared, integer::<u32>),
        DType::U64 => fill(data, declared, integer::<u64>),
        DType::I8 => fill(data, declared, integer::<i8>),
        DType::I16 => fill(data, declared, integer::<i16>),
        DType::I32 => fill(data, declared, integer::<i32>),
        DType::I64 => fill(data, declared, integer::<i64>),
        DType::F16 => fill(data, declared, |x| float(x, f16::from_f64)),
        DType::BF16 => fill(data, declared, |x| float(x, bf16::from_f64)),
        DType::F32 => fill(data, declared, |x| float(x, |x: f32| x)),
        _ => fill(data, declared, |x| float(x, |x: f64| x)),
    }
}

fn boolean(token: &str) -> Option<bool> {
    match token {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    }
}

/// Clients that have only floats write 3 as `3.0`.
fn integer<T: FromStr>(token: &str) -> Option<T> {
    match token.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => {
            whole.parse().ok()
        }
        _ => token.parse().ok(),
    }
}

/// Fails for a number that is too large for the type, rather than make it infinite.
fn float<Wide: FromStr, T: Copy + Into<f64>>(token: &str, narrow: fn(Wide) -> T) -> Option<T> {
    if let Some(word) = token.strip_prefix('"') {
        let word = word.strip_suffix('"').filter(|x| NOT_FINITE.contains(x))?;
        return word.parse().ok().map(narrow);
    }
    let number = narrow(token.parse().ok()?);
    number.into().is_finite().then_some(number)
}

fn fill<T: Element>(
    data: &str,
    declared: &Declaration,
    parse: impl Fn(&str) -> Option<T>,
) -> Answer<Tensor> {
    Ok(Tensor::from_vec(
        &declared.shape,
        elements(data, declared, parse)?,
    )?)
}

fn elements<T>(
    data: &str,
    declared: &Declaration,
    parse: impl Fn(&str) -> Option<T>,
) -> Answer<Vec<T>> {
    let shape = &declared.shape;
    let needed = declared.elements();
    let mut elements = Vec::with_capacity(needed);
    // For each list that is open, how many elements came before it.
    let mut starts = Vec::new();
    let mut rest = data;
    while let Some(&first) = rest.as_bytes().first() {
        let mut length = 1;
        match first {
            b'[' => {
                require!(
                    starts.len() < MOST_AXES,
                    "the data nests more than {MOST_AXES} deep"
                );
                starts.push(elements.len());
            }
            b']' => {
                let count = elements.len() - starts.pop().unwrap_or(0);
                require!(
                    starts.is_empty() || fills_last_axes(count, shape),
                    "a list of {count} elements does not suit the shape {shape:?}"
                );
            }
            b',' | b' ' | b'\n' | b'\r' | b'\t' => {}
            _ => {
                length = token_length(rest);
                let token = &rest[..length];
                let element = parse(token).ok_or_else(|| not_an_element(token, declared.dtype))?;
                require!(
                    elements.len() < needed,
                    "the shape {shape:?} needs {needed} elements, but there are more"
                );
                elements.push(element);
            }
        }
        rest = &rest[length..];
    }
    Ok(elements)
}

/// The length of the number, word or string that some valid JSON starts with.
fn token_length(json: &str) -> usize {
    if json.starts_with('"') {
        let mut values = serde_json::Deserializer::from_str(json).into_iter::<IgnoredAny>();
        values.next();
        return values.byte_offset().max(1);
    }
    let ends = |byte: u8| byte == b',' || byte == b']' || byte.is_ascii_whitespace();
    json.bytes().position(ends).unwrap_or(json.len())
}

/// Whether so many elements are a whole row, or a whole matrix, and so on. This catches ragged and
/// transposed data.
fn fills_last_axes(count: usize, shape: &[usize]) -> bool {
    let mut product = 1usize;
    shape.iter().rev().any(|&size| {
        product = product.saturating_mul(size);
        product == count
    })
}

fn not_an_element(token: &str, dtype: DType) -> Failure {
    let shown = &token[..token.floor_char_boundary(40)];
    let datatype = datatype::name(dtype).unwrap_or_default();
    Failure::invalid(format_args!(
        "the element {shown:?} is not a value of {datatype}"
    ))
}

/// Writes a tensor's elements as a flat list.
pub(super) fn write(tensor: &Tensor, out: &mut Vec<u8>) -> Answer<()> {
    match tensor.dtype() {
        DType::String => serde_json::to_writer(out, &Vec::from_iter(tensor.strings()?))
            .map_err(Failure::internal),
        DType::Bool => write_plain::<bool>(tensor, out),
        DType::U8 => write_plain::<u8>(tensor, out),
        DType::U16 => write_plain::<u16>(tensor, out),
        DType::U32 => write_plain::<u32>(tensor, out),
        DType::U64 => write_plain::<u64>(tensor, out),
        DType::I8 => write_plain::<i8>(tensor, out),
        DType::I16 => write_plain::<i16>(tensor, out),
        DType::I32 => write_plain::<i32>(tensor, out),
        DType::I64 => write_plain::<i64>(tensor, out),
        DType::F16 => write_floats(tensor, f16::to_f32, out),
        DType::BF16 => write_floats(tensor, bf16::to_f32, out),
        DType::F32 => write_floats(tensor, |x: f32| x, out),
        _ => write_floats(tensor, |x: f64| x, out),
    }
}

fn write_plain<T: Element + Serialize>(tensor: &Tensor, out: &mut Vec<u8>) -> Answer<()> {
    serde_json::to_writer(out, tensor.as_slice::<T>()?).map_err(Failure::internal)
}

fn write_floats<T: Element, Wide: Copy + Into<f64> + Serialize>(
    tensor: &Tensor,
    widen: fn(T) -> Wide,
    out: &mut Vec<u8>,
) -> Answer<()> {
    out.push(b'[');
    for (position, &element) in tensor.as_slice::<T>()?.iter().enumerate() {
        if position > 0 {
            out.push(b',');
        }
        let element = widen(element);
        match element.into() {
            f64::INFINITY => out.extend(b"Infinity"),
            f64::NEG_INFINITY => out.extend(b"-Infinity"),
            number if number.is_nan() => out.extend(b"NaN"),
            _ => serde_json::to_writer(&mut *out, &element).map_err(Failure::internal)?,
        }
    }
    out.push(b']');
    Ok(())
}
