use tindra_ir::op::{BinaryOp, Probe, UnaryOp};
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, Op, TensorType, ValueId};
use tindra_scheduler::{Offsets, Schedule, Scheduler, Strategy, check};

fn input(builder: &mut Builder, name: &str, rows: usize) -> ValueId {
    builder
        .input(name, TensorType::new(DType::F32, [rows, 4, 4]))
        .unwrap()
}

fn finish(mut builder: Builder, output: ValueId) -> Graph {
    builder.output("y", output).unwrap();
    builder.finish().unwrap()
}

/// The schedule, its offsets, and the checker's peak.
fn plan(scheduler: Scheduler, graph: &Graph) -> (Schedule, Offsets, usize) {
    let (sizes, mut offsets) = (Bindings::new(), Offsets::new());
    let schedule = scheduler.schedule(graph, &sizes).unwrap();
    schedule.bind(&sizes, &mut offsets).unwrap();
    assert_eq!(schedule.order().len(), graph.nodes().len());
    let bytes = |data| schedule.bytes(data, &sizes).unwrap();
    let peak = check::plan(schedule.dataflow(), schedule.layout(), &offsets, bytes).unwrap();
    (schedule, offsets, peak)
}

fn names<'a>(graph: &'a Graph, schedule: &Schedule) -> Vec<&'a str> {
    schedule
        .order()
        .iter()
        .map(|&node| graph.op(node).name())
        .filter(|&name| name != "Constant")
        .collect()
}

fn branches() -> Graph {
    let mut builder = Builder::new();
    let (big, a, b) = (
        input(&mut builder, "big", 100),
        input(&mut builder, "a", 1),
        input(&mut builder, "b", 1),
    );
    let transposed = builder.transpose(big, &[0, 2, 1]).unwrap();
    let slice = builder.slice(transposed, 0, 0, 1).unwrap();
    let joined = builder.add(Op::Concat { axis: 0 }, &[a, b]).unwrap();
    let result = builder
        .add(Op::Concat { axis: 0 }, &[joined, slice])
        .unwrap();
    finish(builder, result)
}

#[test]
fn memory_aware_runs_the_hungry_branch_first() {
    let graph = branches();
    let (schedule, _, peak) = plan(Scheduler::new().with_sharing(false), &graph);
    assert_eq!(
        (names(&graph, &schedule), peak),
        (vec!["Transpose", "Slice", "Concat", "Concat"], 6464)
    );
}

#[test]
fn topological_goes_left_to_right() {
    let graph = branches();
    let (schedule, _, peak) = plan(
        Scheduler::new()
            .with_sharing(false)
            .with_strategy(Strategy::Topological),
        &graph,
    );
    assert_eq!(
        (names(&graph, &schedule), peak),
        (vec!["Concat", "Transpose", "Slice", "Concat"], 6592)
    );
}

#[test]
fn probes_directly_follow_their_nodes() {
    let mut builder = Builder::new();
    let (a, b) = (input(&mut builder, "a", 1), input(&mut builder, "b", 1));
    let [sum, difference] =
        [BinaryOp::Add, BinaryOp::Sub].map(|op| builder.binary(op, a, b).unwrap());
    let product = builder.binary(BinaryOp::Mul, sum, difference).unwrap();
    let output = builder.add(Op::Identity, &[product]).unwrap();
    let probes = [sum, difference].map(|value| {
        builder
            .node(Op::Probe(Probe::new(|_| {})), &[value])
            .unwrap()
    });
    let graph = finish(builder, output);
    let [sum, difference, product, output] =
        [sum, difference, product, output].map(|v| graph.producer(v).unwrap());
    assert_eq!(
        plan(Scheduler::new(), &graph).0.order(),
        [sum, probes[0], difference, probes[1], product, output]
    );
}

#[test]
fn a_long_chain_needs_no_stack() {
    let mut builder = Builder::new();
    let first = input(&mut builder, "x", 1);
    let last = (0..100_000).fold(first, |x, _| builder.unary(UnaryOp::Neg, x).unwrap());
    let graph = finish(builder, last);
    for strategy in [Strategy::Topological, Strategy::MemoryAware] {
        let order = Scheduler::new()
            .with_strategy(strategy)
            .order(&graph, &Bindings::new())
            .unwrap();
        assert!(order.into_iter().eq(graph.nodes()));
    }
    assert_eq!(
        plan(Scheduler::new().with_sharing(false), &graph)
            .1
            .arena_bytes(),
        128
    );
}

#[test]
fn parts_views_and_in_place_results_share_one_buffer() {
    for (axis, shares) in [(0, true), (1, false)] {
        let mut builder = Builder::new();
        let x = input(&mut builder, "x", 2);
        let halves = [UnaryOp::Sin, UnaryOp::Cos].map(|op| builder.unary(op, x).unwrap());
        let joined = builder.add(Op::Concat { axis }, &halves).unwrap();
        let flat = builder.reshape(joined, &[64.into()]).unwrap();
        let squared = builder.binary(BinaryOp::Mul, flat, flat).unwrap();
        let output = builder.unary(UnaryOp::Neg, squared).unwrap();
        let (schedule, offsets, _) = plan(Scheduler::new(), &finish(builder, output));
        let buffer = |value| schedule.layout().buffer_of(schedule.data(value));
        assert_eq!(
            [buffer(flat), buffer(squared), buffer(output)],
            [buffer(joined), buffer(joined), None]
        );
        assert_eq!(buffer(halves[1]) == buffer(joined), shares);
        assert_eq!(offsets.arena_bytes(), if shares { 256 } else { 512 });
    }
}

#[test]
fn binding_without_a_size_names_the_symbol() {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [Dim::symbol("batch")]))
        .unwrap();
    let y = (0..2).fold(x, |x, _| builder.unary(UnaryOp::Neg, x).unwrap());
    let schedule = Scheduler::new()
        .schedule(&finish(builder, y), &Bindings::new())
        .unwrap();
    assert!(
        schedule
            .bind(&Bindings::new(), &mut Offsets::new())
            .unwrap_err()
            .to_string()
            .contains("batch")
    );
}
