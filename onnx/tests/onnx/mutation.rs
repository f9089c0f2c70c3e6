//! Damaged models and inputs are refused, or run; they never panic. One that runs gives the same
//! after an export.
//!
//! `TINDRA_MUTATIONS` sets the number of mutants, and `TINDRA_MUTATION_CASES` names a folder of
//! further cases.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::{Backend, CompileOptions, Error, Parallel, Run, Serial};
use tindra_interpreter::{Interpreter, evaluate};
use tindra_ir::{Bindings, Graph, Op, Value};
use tindra_onnx::{ExportOptions, ImportOptions, ModelFile, ModelLimits, Operator};

use crate::cases::{files, folders, own_folders};
use crate::export::agree;
use crate::wire::{Field, Kind, Payload, encode, parse, visit_messages};

const LARGEST_TENSOR: usize = 1 << 18;
const CHECKPOINTS: usize = 5000;
const NUMBERS: &[i64] = &[
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    6,
    7,
    9,
    10,
    21,
    -1,
    -1,
    -2,
    -5,
    33,
    1 << 23,
    1 << 31,
    1 << 40,
    1 << 62,
    i64::MAX,
    i64::MIN,
];
const FLOATS: &[f32] = &[
    0.0,
    -1.0,
    0.5,
    3.0,
    1e-30,
    1e9,
    1e30,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

/// A valid model may loop for ever, so a run is stopped after so many checkpoints.
struct Budget {
    passed: AtomicUsize,
    most: usize,
}

impl Budget {
    fn of(most: usize) -> Self {
        Self {
            passed: AtomicUsize::new(0),
            most,
        }
    }
}

impl Parallel for Budget {
    fn threads(&self) -> usize {
        1
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<(), Error> {
        Serial.for_each(pieces, work)
    }

    fn checkpoint(&self) -> Result<(), Error> {
        if self.passed.fetch_add(1, Ordering::Relaxed) < self.most {
            Ok(())
        } else {
            Err(Error::Stopped)
        }
    }
}

struct Mutator(fastrand::Rng);

impl Mutator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn bytes(&mut self, bytes: &mut Vec<u8>) {
        let at = self.0.usize(..=bytes.len());
        let new = match self.0.u8(..8) {
            0 => return bytes.truncate(at),
            1 => return bytes.insert(at, self.0.u8(..)),
            2 | 3 => (at, vec![self.0.u8(..)]),
            4 | 5 => (at / 4 * 4, self.pick(FLOATS).to_le_bytes().to_vec()),
            _ => (at / 8 * 8, self.pick(NUMBERS).to_le_bytes().to_vec()),
        };
        bytes
            .iter_mut()
            .skip(new.0)
            .zip(new.1)
            .for_each(|(byte, new)| *byte = new);
    }

    fn field(&mut self, fields: &mut Vec<Field>) {
        let Some(at) = self.0.choice(0..fields.len()) else {
            return;
        };
        match (self.0.u8(..10), &mut fields[at].1) {
            (0, _) => drop(fields.remove(at)),
            (1, _) => fields.insert(at, fields[at].clone()),
            (2, _) => fields[at].1 = self.pick(&fields.clone()).1,
            (_, Payload::Number(number)) => *number = self.pick(NUMBERS),
            (_, Payload::Float(float)) => *float = self.pick(FLOATS).to_le_bytes(),
            (_, Payload::Bytes(bytes)) => self.bytes(bytes),
            (_, Payload::Message(_, inner)) => self.field(inner),
        }
    }

    /// Sets one of the node's own attributes, perhaps after making it another operator.
    fn attribute(&mut self, node: &mut Vec<Field>) {
        let all: Vec<&Operator> = tindra_onnx::operators().collect();
        let is_own = |operator: &&Operator| {
            let op_type = operator.name().as_bytes();
            node.iter()
                .any(|field| matches!(field, (4, Payload::Bytes(name)) if name == op_type))
        };
        let own = all
            .iter()
            .copied()
            .find(is_own)
            .filter(|_| self.0.u8(..4) > 0);
        let operator = own.unwrap_or_else(|| self.pick(&all));
        if own.is_none() {
            node.retain(|(number, _)| *number != 5);
            node.extend(
                [(4, operator.name()), (7, operator.domain())]
                    .map(|(number, text)| (number, Payload::Bytes(text.into()))),
            );
        }
        let Some(name) = self.0.choice(operator.attributes().collect::<Vec<_>>()) else {
            return;
        };
        let (kind, number, count) = match name.ends_with('s') || name.ends_with("shape") {
            true if self.0.bool() => (7, 8, self.0.usize(..5)),
            _ => self.pick(&[(2, 3, 1), (2, 3, 1), (2, 3, 1), (1, 2, 1)]),
        };
        let mut fields = vec![
            (1, Payload::Bytes(name.into())),
            (20, Payload::Number(kind)),
        ];
        let mut value = || {
            if kind == 1 {
                Payload::Float(self.pick(FLOATS).to_le_bytes())
            } else {
                Payload::Number(self.pick(NUMBERS))
            }
        };
        fields.extend((0..count).map(|_| (number, value())));
        node.insert(0, (5, Payload::Message(Kind::Attribute, fields)));
    }

    fn model(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut model = parse(Kind::Model, bytes);
        for _ in 0..self.0.usize(1..3) {
            let wanted = self.pick(&[
                Kind::Node,
                Kind::Node,
                Kind::Node,
                Kind::Attribute,
                Kind::Attribute,
                Kind::Tensor,
                Kind::Leaf,
                Kind::TensorType,
                Kind::Graph,
            ]);
            let mut count = 0;
            visit_messages(Kind::Model, &mut model, &mut |kind, _| {
                count += i64::from(kind == wanted)
            });
            let mut left = self.0.i64(0..count.max(1));
            visit_messages(Kind::Model, &mut model, &mut |kind, fields| {
                left -= i64::from(kind == wanted);
                match kind == wanted && left == -1 {
                    true if kind == Kind::Node && self.0.u8(..3) > 0 => self.attribute(fields),
                    true => self.field(fields),
                    false => {}
                }
            });
        }
        encode(&model)
    }
}

/// Whether the model ran to its end.
fn runs(model: Vec<u8>, inputs: &[Vec<u8>], rewrites: bool) -> Option<()> {
    let limits = ModelLimits::default()
        .with_nodes(20_000)
        .with_largest_constant(LARGEST_TENSOR);
    let mut graph = ModelFile::from_bytes(model, &limits)
        .ok()?
        .import(&ImportOptions::new())
        .ok()?;
    if rewrites {
        graph = rewritten(graph);
    }
    let back = tindra_onnx::export(&graph, &ExportOptions::new()).and_then(|export| {
        let file = ModelFile::from_bytes(export.protobuf(), &ModelLimits::default()).unwrap();
        file.with_weights(export.into_weights())
            .import(&ImportOptions::new())
    });
    let ports = graph.signature().inputs().iter().zip(inputs);
    let inputs: Vec<_> = ports
        .map(|(port, bytes)| tindra_onnx::read_value(bytes, port.ty()).ok())
        .collect::<Option<_>>()?;
    let expected = run(&graph, &inputs, 1).ok()?;
    if graph
        .signature()
        .inputs()
        .iter()
        .any(|port| port.name().is_empty())
    {
        assert!(matches!(back, Err(tindra_onnx::Error::Unexportable(_))));
        return Some(());
    }
    // What is spelled out takes more steps and wider tensors.
    let outputs = |subject: &Graph| {
        run(subject, &inputs, 64).unwrap_or_else(|error| panic!("{error}\n{graph}"))
    };
    let all_agree = |a: &[Value], b: &[Value]| a.iter().zip(b).all(|(a, b)| agree(a, b));
    let back = back.unwrap_or_else(|error| panic!("{error}\n{graph}"));
    let is_random = graph.nodes().any(|node| graph.op(node).has_effect());
    if is_random || all_agree(&outputs(&back), &expected) {
        return Some(());
    }
    // A fused operator rounds once, and its formula at each step. Huge inputs or weights make that
    // show, or overflow a step. Then the two must agree once both are fused.
    let actual = outputs(&rewritten(back));
    let expected = outputs(&rewritten(graph.clone()));
    assert!(
        all_agree(&actual, &expected),
        "{actual:?} for {expected:?}\n{graph}"
    );
    Some(())
}

fn rewritten(graph: Graph) -> Graph {
    let budget = Budget::of(CHECKPOINTS);
    let fold = |op: &Op, operands: &[Value]| {
        let run = Run::new(&budget);
        evaluate(op, operands, &Bindings::new(), LARGEST_TENSOR, &run).ok()
    };
    tindra_ir::rewrite(graph, &fold)
}

/// Runs a graph within so many times the usual limits.
fn run(graph: &Graph, inputs: &[Value], allowance: usize) -> Result<Vec<Value>, Error> {
    let mut outputs = vec![Value::None; graph.outputs().len()];
    let options = CompileOptions::default().with_largest_tensor(allowance * LARGEST_TENSOR);
    let budget = Budget::of(allowance * CHECKPOINTS);
    Interpreter::new()
        .compile(graph.clone(), &options)?
        .runner()
        .run(inputs, &mut outputs, &Run::new(&budget))?;
    Ok(outputs)
}

fn try_mutant(case: &Path, seed: u64) -> bool {
    let (mut model, mut inputs) = (
        std::fs::read(case.join("model.onnx")).unwrap(),
        files(case, 0, "input"),
    );
    let mut mutator = Mutator(fastrand::Rng::with_seed(seed));
    match (mutator.0.u8(..8), mutator.0.choice(&mut inputs)) {
        (0, _) => mutator.bytes(&mut model),
        (1 | 2, Some(input)) => {
            let mut fields = parse(Kind::Tensor, input);
            (0..2).for_each(|_| mutator.field(&mut fields));
            *input = encode(&fields);
        }
        _ => model = mutator.model(&model),
    }
    runs(model, &inputs, mutator.0.bool()).is_some()
}

#[test]
fn mutants_never_panic() {
    let count: u64 = std::env::var("TINDRA_MUTATIONS").map_or(400, |count| count.parse().unwrap());
    let mut cases = own_folders();
    cases.extend(
        std::env::var_os("TINDRA_MUTATION_CASES")
            .iter()
            .flat_map(|root| folders(&PathBuf::from(root))),
    );
    let (mut ran, mut panics, mut slowest) = (0, Vec::new(), (std::time::Duration::ZERO, 0));
    for (seed, case) in (0..count).zip(cases.iter().cycle()) {
        let start = std::time::Instant::now();
        match catch_unwind(AssertUnwindSafe(|| try_mutant(case, seed))) {
            Ok(has_run) => ran += u64::from(has_run),
            Err(_) => {
                eprintln!("that was seed {seed}, of {case:?}");
                panics.push((seed, case));
            }
        }
        slowest = slowest.max((start.elapsed(), seed));
    }
    println!(
        "{ran} of {count} mutants ran; the slowest took {:?}, with seed {}",
        slowest.0, slowest.1
    );
    assert!(panics.is_empty(), "these seeds panicked: {panics:?}");
    assert!(
        (count / 20..count * 19 / 20).contains(&ran),
        "{ran} of {count} mutants ran, so one side went untested"
    );
}
