//! The conformance suite's operator cases, exported and imported again. This names what the
//! compiler cannot: an operator that has no case, or no row in the importer's tables.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tindra_backend::{Backend, CompileOptions, Program};
use tindra_interpreter::Interpreter;
use tindra_ir::{Graph, NodeId, Op};
use tindra_testsuite::Suite;

use super::round_trip;

/// The interpreter, on what comes back from a model.
#[derive(Clone, Default)]
struct Reimporting {
    /// The variants that it was given, such as `Op::Conv` and `UnaryOp::Relu`.
    seen: Arc<Mutex<BTreeSet<String>>>,
}

impl Reimporting {
    fn note_operators(&self, graph: &Graph) {
        let mut seen = self.seen.lock().unwrap();
        for node in graph.nodes() {
            let op = graph.op(node);
            seen.insert(format!("Op::{}", first_word(&format!("{op:?}"))));
            match op {
                Op::Unary(op) => seen.insert(format!("UnaryOp::{}", op.name())),
                Op::Binary(op) => seen.insert(format!("BinaryOp::{}", op.name())),
                _ => continue,
            };
        }
    }
}

impl Backend for Reimporting {
    fn name(&self) -> &str {
        "reimporting"
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<(), String> {
        Interpreter::new().supports(graph, node)
    }

    fn compile(
        &self,
        graph: Graph,
        options: &CompileOptions<'_>,
    ) -> tindra_backend::Result<Arc<dyn Program>> {
        self.note_operators(&graph);
        Interpreter::new().compile(round_trip(&graph), options)
    }
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric()).next().unwrap()
}

/// An enum's variants, read from its source since Rust cannot list them.
fn variants(source: &str, name: &str) -> Vec<String> {
    let opening = format!(" {name} {{");
    let mut lines = source.lines().skip_while(|line| !line.ends_with(&opening));
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let outer = indentation(lines.next().unwrap());
    let variants: Vec<String> = lines
        .take_while(|line| line.is_empty() || indentation(line) > outer)
        .map(|line| first_word(line.trim_start()))
        .filter(|word| word.starts_with(char::is_uppercase))
        .map(|variant| format!("{name}::{variant}"))
        .collect();
    assert!(!variants.is_empty(), "found no variants of {name}");
    variants
}

#[test]
fn every_operator_has_a_conformance_case_that_survives() {
    let backend = Reimporting::default();
    for pattern in [
        "operators::*",
        "shapes::*",
        "state::*caches*",
        "classical::*",
    ] {
        assert_eq!(Suite::for_backend(backend.clone()).failures(pattern), []);
    }

    let elementwise = include_str!("../../../../ir/src/op/elementwise.rs");
    let mut missing = variants(include_str!("../../../../ir/src/op/mod.rs"), "Op");
    missing.extend(variants(elementwise, "UnaryOp"));
    missing.extend(variants(elementwise, "BinaryOp"));
    let seen = backend.seen.lock().unwrap();
    // A probe has no result to compare, and cannot be exported.
    missing.retain(|variant| !seen.contains(variant) && variant != "Op::Probe");
    assert!(
        missing.is_empty(),
        "{missing:?} need a case in testsuite/src/cases/operators"
    );
}
