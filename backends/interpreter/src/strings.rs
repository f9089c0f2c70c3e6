//! The operators of other families, when their elements are strings.
//!
//! To move or compare strings, each is given a number, and the operator runs on the numbers.

use std::collections::BTreeMap;

use tindra_backend::{Error, Result};
use tindra_ir::{DType, Op, Tensor};

use crate::context::{NodeContext, Scratch};
use crate::dispatch::on_tensors;
use crate::element::{Input, Output};
use crate::kernels::KernelCall;

/// The significant digits of a float as a string.
const DIGITS: i32 = 8;

/// A tensor's strings, to be read in any order.
pub fn listed<'a, 'c>(cx: &NodeContext<'c>, x: &'a Tensor) -> Result<Scratch<'c, &'a str>> {
    let mut list = cx.scratch_with_capacity(x.len())?;
    for string in x.strings()? {
        cx.tick(2 + string.len() / 16)?;
        list.push(string);
    }
    Ok(list)
}

pub fn run(call: &KernelCall<'_>, op: &Op) -> Result<Vec<Tensor>> {
    let (cx, x) = (call.cx, call.operands[0]);
    match (op, x.dtype, call.results[0].dtype()) {
        (Op::Cast(_), DType::String, DType::String) => Ok(vec![x.tensor.clone()]),
        (Op::Cast(_), DType::String, _) => call.fill(|y| parse(x, y)),
        (Op::Cast(_), ..) => {
            let texts = cx.scratch(x.len(), |index| {
                drop(cx.tick(32));
                spell(x, index)
            })?;
            Ok(vec![cx.strings(x.shape, |index| [&texts[index]])?])
        }
        _ => on_numbers(call, op),
    }
}

fn on_numbers(call: &KernelCall<'_>, op: &Op) -> Result<Vec<Tensor>> {
    let cx = call.cx;
    let texts = || call.operands.iter().filter(|x| x.dtype == DType::String);
    // What an operator leaves as zero is the empty string.
    let mut pool = cx.scratch_with_capacity(1 + texts().map(Input::len).sum::<usize>())?;
    pool.push("");

    // To be compared, equal strings need equal numbers, in the order of the strings.
    let compares = matches!(op, Op::Binary(_) | Op::Unique { .. });
    let mut ranks = BTreeMap::new();
    if compares {
        for x in texts() {
            for string in x.tensor.strings()? {
                cx.tick(32)?;
                ranks.insert(string, 0);
            }
        }
        for (&string, rank) in &mut ranks {
            *rank = pool.len();
            pool.push(string);
        }
    }

    let mut operands = Vec::new();
    for x in call.operands {
        if x.dtype != DType::String {
            operands.push(x.tensor.clone());
            continue;
        }
        let mut numbers = cx.zeros(DType::I64, x.shape)?;
        for (number, string) in numbers
            .as_mut_slice::<i64>()?
            .iter_mut()
            .zip(x.tensor.strings()?)
        {
            cx.tick(if compares { 32 } else { 2 })?;
            *number = ranks.get(string).copied().unwrap_or_else(|| {
                pool.push(string);
                pool.len() - 1
            }) as i64;
        }
        operands.push(numbers);
    }

    let mut results = on_tensors(cx, op, &Vec::from_iter(&operands))?;
    for (result, fact) in results.iter_mut().zip(call.results) {
        if fact.dtype() == DType::String {
            let numbers = result.as_slice::<i64>()?;
            *result = cx.strings(result.shape(), |index| [pool[numbers[index] as usize]])?;
        }
    }
    Ok(results)
}

fn parse(x: Input<'_>, y: &mut Output<'_>) -> Result<()> {
    for (index, string) in x.tensor.strings()?.enumerate() {
        y.cx.tick(16 + string.len())?;
        let text = string.trim();
        match (text.parse::<i128>(), text.parse::<f64>()) {
            (Ok(whole), _) if !y.dtype.is_float() => y.set_int(index, whole),
            (_, Ok(number)) => y.set_float(index, number),
            _ => {
                let shown = &text[..text.floor_char_boundary(60)];
                return Err(Error::invalid(format!(
                    "the string {shown:?} is not a number"
                )));
            }
        }
    }
    Ok(())
}

/// An element as ONNX Runtime writes it, which for a float is C's `%.8g`.
fn spell(x: Input<'_>, index: usize) -> String {
    if !x.dtype.is_float() {
        return x.int(index).to_string();
    }
    let number = x.float(index);
    let scientific = format!("{number:.*e}", DIGITS as usize - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", "INF");
    };
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits
            .trim_end_matches('0')
            .trim_end_matches('.')
            .to_owned(),
        false => digits.to_owned(),
    };
    match exponent.parse().unwrap_or(0) {
        exponent @ -4..DIGITS => trimmed(&format!("{number:.*}", (DIGITS - 1 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}
