//! The operators on strings.

use tindra_backend::Result;
use tindra_ir::op::{Pattern, TextOp, TokenRule, Tokenizer};
use tindra_ir::{DType, Tensor};

use super::{KernelCall, fixed_shape};
use crate::context::{NodeContext, Scratch};
use crate::dispatch::unknown;
use crate::strings::listed;
use crate::walk::Offsets;

pub fn run(call: &KernelCall<'_>, op: &TextOp) -> Result<Vec<Tensor>> {
    let (cx, [x]) = (call.cx, call.required());
    let x = x.tensor;
    match op {
        TextOp::Concat => concat(call),
        TextOp::Lowercase => change_case(cx, x, |c| c.to_lowercase().next().unwrap_or(c)),
        TextOp::Uppercase => change_case(cx, x, |c| match c.to_uppercase() {
            mut upper if upper.len() == 1 => upper.next().unwrap_or(c),
            _ => c,
        }),
        TextOp::Matches(pattern) => call.fill(|y| {
            for (index, string) in x.strings()?.enumerate() {
                cx.tick(16 + string.len())?;
                y.set_bits(index, pattern.matches(string).into());
            }
            Ok(())
        }),
        TextOp::Split {
            delimiter,
            max_splits,
        } => {
            let parts = Parts::of(cx, x, |text, parts| {
                split(cx, text, delimiter, *max_splits, parts)
            })?;
            let mut counts = cx.zeros(DType::I64, x.shape())?;
            for (index, count) in counts.as_mut_slice::<i64>()?.iter_mut().enumerate() {
                *count = parts.row(index).len() as i64;
            }
            Ok(vec![parts.padded(cx, x, "")?, counts])
        }
        TextOp::Tokenize(tokenizer) => Ok(vec![tokenize(cx, x, tokenizer)?]),
        _ => Err(unknown("such operator on strings")),
    }
}

fn concat(call: &KernelCall<'_>) -> Result<Vec<Tensor>> {
    let (cx, [a, b]) = (call.cx, call.required());
    let shape = fixed_shape(&call.results[0])?;
    drop(cx.zeros(DType::String, &shape)?);
    let (firsts, seconds) = (listed(cx, a.tensor)?, listed(cx, b.tensor)?);
    let mut offsets = Offsets::broadcast(a.shape, &shape).zip(Offsets::broadcast(b.shape, &shape));
    let pairs = cx.scratch(shape.iter().product(), |_| {
        offsets.next().unwrap_or_default()
    })?;
    Ok(vec![cx.strings(&shape, |index| {
        [firsts[pairs[index].0], seconds[pairs[index].1]]
    })?])
}

fn change_case(cx: &NodeContext<'_>, x: &Tensor, change: fn(char) -> char) -> Result<Vec<Tensor>> {
    // All strings go into one, which saves an allocation for each.
    cx.check_size(x.bytes().len(), "the strings")?;
    let mut changed = String::new();
    let mut ends = cx.scratch_with_capacity(x.len() + 1)?;
    ends.push(0);
    for string in x.strings()? {
        for c in string.chars() {
            cx.tick(1)?;
            changed.push(change(c));
        }
        cx.tick(1)?;
        ends.push(changed.len());
    }
    Ok(vec![cx.strings(x.shape(), |index| {
        [&changed[ends[index]..ends[index + 1]]]
    })?])
}

/// The parts of each of a tensor's strings.
struct Parts<'a, 'c> {
    all: Scratch<'c, &'a str>,
    /// Where each string's parts start, and then where the last one's end.
    starts: Scratch<'c, usize>,
}

impl<'a, 'c> Parts<'a, 'c> {
    /// `cut` appends a string's parts, of which there may be two more than it has bytes.
    fn of(
        cx: &NodeContext<'c>,
        x: &'a Tensor,
        cut: impl Fn(&'a str, &mut Vec<&'a str>) -> Result<()>,
    ) -> Result<Self> {
        let mut all = cx.scratch_with_capacity(x.bytes().len())?;
        let mut starts = cx.scratch_with_capacity(x.len() + 1)?;
        starts.push(0);
        for string in x.strings()? {
            cx.tick(4)?;
            cut(string, &mut all)?;
            starts.push(all.len());
        }
        Ok(Self { all, starts })
    }

    fn row(&self, index: usize) -> &[&'a str] {
        &self.all[self.starts[index]..self.starts[index + 1]]
    }

    fn width(&self) -> usize {
        self.starts
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .max()
            .unwrap_or(0)
    }

    fn padded(&self, cx: &NodeContext<'_>, x: &Tensor, padding: &'a str) -> Result<Tensor> {
        let width = self.width();
        let part = |index: usize| {
            [*self
                .row(index / width)
                .get(index % width)
                .unwrap_or(&padding)]
        };
        cx.strings(&[x.shape(), &[width]].concat(), part)
    }
}

fn split<'a>(
    cx: &NodeContext<'_>,
    text: &'a str,
    delimiter: &str,
    max_splits: usize,
    parts: &mut Vec<&'a str>,
) -> Result<()> {
    let mut rest = if delimiter.is_empty() {
        text.trim()
    } else {
        text
    };
    if rest.is_empty() {
        return Ok(());
    }
    for _ in 0..max_splits {
        let halves = match delimiter {
            "" => rest
                .split_once(char::is_whitespace)
                .map(|(part, after)| (part, after.trim_start())),
            _ => rest.split_once(delimiter),
        };
        let Some((part, after)) = halves else {
            break;
        };
        cx.tick(8 + part.len() / 4)?;
        parts.push(part);
        rest = after;
    }
    parts.push(rest);
    Ok(())
}

fn tokenize(cx: &NodeContext<'_>, x: &Tensor, tokenizer: &Tokenizer) -> Result<Tensor> {
    let shortest = tokenizer.shortest.max(1);
    let parts = Parts::of(cx, x, |text, tokens| {
        tokens.extend(tokenizer.marks_ends.then_some("\u{2}"));
        match &tokenizer.rule {
            TokenRule::Matching(pattern) => matching(cx, text, pattern, shortest, tokens)?,
            TokenRule::Between(separators) => {
                tokens.extend(between(cx, text, separators, shortest)?)
            }
            _ => {
                cx.tick(text.len())?;
                tokens.extend(text.split_inclusive(|_| true));
            }
        }
        tokens.extend(tokenizer.marks_ends.then_some("\u{3}"));
        Ok(())
    })?;
    // Marks alone make no result, except around characters.
    if tokenizer.marks_ends && parts.width() == 2 && tokenizer.rule != TokenRule::Characters {
        return cx.strings(&[x.shape(), &[0]].concat(), |_| [""]);
    }
    parts.padded(cx, x, &tokenizer.padding)
}

fn is_long_enough(token: &str, shortest: usize) -> bool {
    token.chars().nth(shortest - 1).is_some()
}

/// The position after the character at `start`, which is beyond the text at its end.
fn after_character(text: &str, start: usize) -> usize {
    start + text[start..].chars().next().map_or(1, char::len_utf8)
}

fn matching<'a>(
    cx: &NodeContext<'_>,
    text: &'a str,
    pattern: &Pattern,
    shortest: usize,
    tokens: &mut Vec<&'a str>,
) -> Result<()> {
    let mut from = 0;
    while let Some(found) = pattern.find(text, from) {
        cx.tick(32 + found.end - from)?;
        let token = &text[found.clone()];
        if is_long_enough(token, shortest) {
            tokens.push(token);
            from = found.end;
        } else {
            from = after_character(text, found.start);
        }
    }
    Ok(())
}

fn between<'a>(
    cx: &NodeContext<'_>,
    text: &'a str,
    separators: &[Pattern],
    shortest: usize,
) -> Result<Vec<&'a str>> {
    let mut tokens = vec![text];
    for separator in separators {
        for piece in std::mem::take(&mut tokens) {
            let mut from = 0;
            while let Some(found) = separator.find(piece, from) {
                cx.tick(32 + found.end - from)?;
                tokens.push(&piece[from..found.start]);
                from = if found.is_empty() {
                    after_character(piece, found.start)
                } else {
                    found.end
                };
            }
            cx.tick(32)?;
            tokens.extend(piece.get(from..));
        }
        tokens.retain(|token| is_long_enough(token, shortest));
    }
    Ok(tokens)
}
