//! The operators on strings.

use tindra_ir::op::{Pattern, TextOp, TokenRule};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::operators::MICROSOFT;

pub fn spell<'a>(n: &IrNode<'a>, op: &TextOp) -> Result<Draft<'a>> {
    Ok(match op {
        TextOp::Concat => n.pass("StringConcat").since(20),
        TextOp::Lowercase => change_case(n, "LOWER"),
        TextOp::Uppercase => change_case(n, "UPPER"),
        TextOp::Matches(pattern) => n
            .pass("RegexFullMatch")
            .text("pattern", pattern.source())
            .since(20),
        TextOp::Split {
            delimiter,
            max_splits,
        } => n
            .pass("StringSplit")
            .text("delimiter", delimiter)
            .when(*max_splits < usize::MAX, |draft| {
                draft.count("maxsplit", *max_splits)
            })
            .since(20),
        TextOp::Tokenize(tokenizer) => {
            let draft = n
                .pass("Tokenizer")
                .of(MICROSOFT)
                .int("mark", tokenizer.marks_ends.into())
                .count("mincharnum", tokenizer.shortest.max(1))
                .text("pad_value", &tokenizer.padding);
            match &tokenizer.rule {
                TokenRule::Characters => draft.texts("separators", [""]),
                TokenRule::Matching(pattern) => draft.text("tokenexp", &grouped(pattern)),
                TokenRule::Between(patterns) => {
                    let patterns = Vec::from_iter(patterns.iter().map(grouped));
                    draft.texts("separators", patterns.iter().map(String::as_str))
                }
                other => return Err(unknown(other)),
            }
        }
        other => return Err(unknown(other)),
    })
}

/// The operator takes these two patterns for a request to split into characters.
fn grouped(pattern: &Pattern) -> String {
    match pattern.source() {
        source @ ("" | ".") => format!("(?:{source})"),
        source => source.to_owned(),
    }
}

/// ONNX's operator takes only a vector.
fn change_case<'a>(n: &IrNode<'a>, action: &str) -> Draft<'a> {
    let [x] = n.wires();
    let vector = n.apply("Reshape", &[x, n.ints(&[-1])]);
    let changed = n
        .node("StringNormalizer", &[vector])
        .text("case_change_action", action)
        .text("locale", "C.UTF-8");
    n.reshaping(changed.add(), &[n.shape(x)])
}
