//! Loops and sequences on both backends: what they compute, and the memory that they take.

use std::sync::atomic::{AtomicUsize, Ordering};

use tindra_backend::{Backend, CompileOptions, Error, Parallel, Result, Run, Serial};
use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, Cumulate, CumulateOp, SequenceOp};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType, Value, ValueId};

use crate::Cpu;

/// The number of floats in what each turn makes.
const ROW: usize = 256;

fn backends() -> [Box<dyn Backend>; 2] {
    [Box::new(Cpu::new()), Box::new(Interpreter::new())]
}

fn run(backend: &dyn Backend, graph: &Graph, input: Tensor, run: &Run<'_>) -> Result<Tensor> {
    let program = backend.compile(graph.clone(), &CompileOptions::default())?;
    let mut outputs = vec![Value::None; graph.outputs().len()];
    program.runner().run(&[input.into()], &mut outputs, run)?;
    Ok(outputs[0].tensor()?.clone())
}

/// The ways in which exporters make a loop collect a row for each turn.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Collection {
    ScanOutput,
    Sequence,
    Concat,
    Scatter,
}

const COLLECTIONS: [Collection; 4] = [
    Collection::ScanOutput,
    Collection::Sequence,
    Collection::Concat,
    Collection::Scatter,
];

fn filled(builder: &mut Builder, number: ValueId, shape: &[Dim]) -> ValueId {
    let number = builder.cast(number, DType::F32).unwrap();
    let shape = builder.dims(shape).unwrap();
    builder.add(Op::Expand, &[number, shape]).unwrap()
}

/// Gives `[turns, ROW]`, where each row holds its own index.
fn collecting_loop(collection: Collection) -> Graph {
    let mut outer = Builder::new();
    let scalar = |dtype| TensorType::new(dtype, [0usize; 0]);
    let turns = outer.input("turns", scalar(DType::I64)).unwrap();
    let zero = outer.scalar(DType::F32, 0.0).unwrap();
    let start = match collection {
        Collection::ScanOutput => zero,
        Collection::Sequence => {
            let op = Op::Sequence(SequenceOp::Construct(DType::F32));
            outer.add(op, &[]).unwrap()
        }
        Collection::Concat => filled(&mut outer, zero, &[0.into(), ROW.into()]),
        Collection::Scatter => {
            let sizes = [outer.unsqueeze(turns, &[0]), outer.ints(&[ROW as i64])];
            let shape = outer.add(Op::Concat { axis: 0 }, &sizes.map(|size| size.unwrap()));
            outer.add(Op::Expand, &[zero, shape.unwrap()]).unwrap()
        }
    };

    let mut body = Builder::new();
    let index = body.input("index", scalar(DType::I64)).unwrap();
    let goes_on = body.input("goes_on", scalar(DType::Bool)).unwrap();
    let ty = match collection {
        Collection::ScanOutput | Collection::Sequence => outer.fact(start).ty().clone(),
        _ => TensorType::new(DType::F32, [Dim::UNKNOWN, ROW.into()]).into(),
    };
    let so_far = body.input("so_far", ty).unwrap();
    let row = filled(&mut body, index, &[ROW.into()]);
    let rows = body.unsqueeze(row, &[0]).unwrap();
    let next = match collection {
        Collection::ScanOutput => Ok(so_far),
        Collection::Sequence => body.add(Op::Sequence(SequenceOp::Insert), &[so_far, rows]),
        Collection::Concat => body.add(Op::Concat { axis: 0 }, &[so_far, rows]),
        Collection::Scatter => {
            let position = body.unsqueeze(index, &[0, 1]).unwrap();
            body.add(Op::ScatterNd { combine: None }, &[so_far, position, rows])
        }
    };
    body.output("goes_on", goes_on).unwrap();
    body.output("next", next.unwrap()).unwrap();
    if collection == Collection::ScanOutput {
        body.output("row", row).unwrap();
    }

    let op = Op::Loop {
        body: body.finish().unwrap().into(),
        carried: 1,
    };
    let always = outer.constant(Tensor::scalar(true)).unwrap();
    let node = outer.node(op, &[turns, always, start]).unwrap();
    let mut y = *outer.graph().results(node).last().unwrap();
    if collection == Collection::Sequence {
        let (axis, stack) = (0, false);
        let op = Op::Sequence(SequenceOp::Concat { axis, stack });
        y = outer.add(op, &[y]).unwrap();
    }
    outer.output("y", y).unwrap();
    outer.finish().unwrap()
}

#[test]
fn loops_collect_their_rows_within_a_few_times_their_size() {
    let turns = 1000;
    let limited = Run::default().with_memory_limit(4 * turns * ROW * size_of::<f32>());
    let expected: Vec<f32> = (0..turns * ROW).map(|k| (k / ROW) as f32).collect();
    for backend in backends() {
        for collection in COLLECTIONS {
            let graph = collecting_loop(collection);
            let y = run(&*backend, &graph, Tensor::scalar(turns as i64), &limited)
                .unwrap_or_else(|error| panic!("{collection:?} on {}: {error}", backend.name()));
            assert_eq!(y.shape(), [turns, ROW]);
            assert!(y.as_slice::<f32>().unwrap() == expected, "{collection:?}");
        }
    }
}

#[test]
fn a_loop_that_collects_too_much_is_an_error() {
    let limited = Run::default().with_memory_limit(200_000);
    for backend in backends() {
        for collection in COLLECTIONS {
            let graph = collecting_loop(collection);
            let result = run(&*backend, &graph, Tensor::scalar(1000i64), &limited);
            assert!(
                matches!(result, Err(Error::OutOfMemory { limit: 200_000, .. })),
                "{collection:?} on {}",
                backend.name()
            );
        }
    }
}

/// Counts the moments at which a run could give way.
#[derive(Default)]
struct Counting(AtomicUsize);

impl Parallel for Counting {
    fn threads(&self) -> usize {
        1
    }

    fn for_each(&self, pieces: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Result<()> {
        self.0.fetch_add(pieces, Ordering::Relaxed);
        Serial.for_each(pieces, work)
    }

    fn checkpoint(&self) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

#[test]
fn one_long_row_gives_way_many_times() {
    let length = 1 << 20;
    let numbers = (0..length).map(|k| (k as f32).sin()).collect();
    let numbers = Tensor::vector::<f32>(numbers);
    let (axis, greatest, sorted) = (0, true, true);
    for (op, setting) in [
        (Op::Softmax { axis }, None),
        (Op::NonZero, None),
        (Op::Unique { axis, sorted }, None),
        (Op::Binary(BinaryOp::Pow), Some(Tensor::scalar(3i64))),
        (
            Op::TopK { axis, greatest },
            Some(Tensor::vector(vec![9i64])),
        ),
        (
            Op::Cumulate(Cumulate::new(CumulateOp::Sum)),
            Some(Tensor::scalar(axis)),
        ),
    ] {
        let mut builder = Builder::new();
        let mut operands = vec![builder.input("x", TensorType::from(&numbers)).unwrap()];
        operands.extend(setting.map(|setting| builder.constant(setting).unwrap()));
        let node = builder.node(op.clone(), &operands).unwrap();
        let y = builder.graph().results(node)[0];
        builder.output("y", y).unwrap();
        let graph = builder.finish().unwrap();
        for backend in backends() {
            let counting = Counting::default();
            run(&*backend, &graph, numbers.clone(), &Run::new(&counting)).unwrap();
            let count = counting.0.into_inner();
            assert!(count >= 8, "{op:?} on {}: {count}", backend.name());
        }
    }
}
