//! Requests that queue are joined, and each keeps what is its own.
//!
//! The host has no workers, so it has one run under way, and a run happens when its gate opens. A
//! network's first two batches are trials of two rows, whatever the times are.

use std::sync::Arc;
use std::time::Duration;

use tindra_interpreter::Interpreter;
use tindra_ir::op::{MapOp, ReduceOp, TextOp};
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, Op, Symbol, Tensor, TensorType};
use tindra_runtime::{
    Batching, Context, Device, Error, Host, LoadOptions, LocalDevice, Network, Outcome, Pending,
    RunOptions, Tally,
};
use tindra_testsuite::devices::Rigged;

/// `y = [10, 11, 12][x]` for `x[rows, columns]`, and `sum`, which adds `y` along `axis`.
fn graph(axis: i64) -> Graph {
    let mut builder = Builder::new();
    let shape = [Dim::symbol("rows"), Dim::symbol("columns")];
    let x = builder.input("x", TensorType::new(DType::I64, shape));
    let table = builder.ints(&[10, 11, 12]).unwrap();
    let y = builder.add(Op::Gather { axis: 0 }, &[table, x.unwrap()]);
    let y = y.unwrap();
    let sum = builder.reduce(ReduceOp::Sum, y, &[axis], false).unwrap();
    builder.name_value(sum, "total");
    builder.output("y", y).unwrap();
    builder.output("sum", sum).unwrap();
    builder.finish().unwrap()
}

struct Busy {
    host: Host,
    device: Arc<Rigged>,
    network: Network,
    /// Holds the one thread.
    _first: Pending,
}

impl Busy {
    fn new() -> Self {
        Self::with(
            graph(1),
            LoadOptions::new().with_batching(Batching::proved()),
        )
    }

    fn with(graph: Graph, options: LoadOptions) -> Self {
        let local = LocalDevice::new("local", Arc::new(Interpreter::new()));
        let device = Arc::new(Rigged::new(Arc::new(local)));
        let host = Host::builder().threads(0).devices([device.clone() as _]);
        let host = host.build().unwrap();
        let network = host.add("main", graph, &options).unwrap();
        device.runs().close();
        let first = network.submit(row(&[0]), &RunOptions::new());
        assert_eq!(device.runs().held(), 1, "a lone request starts at once");
        Self {
            host,
            device,
            network,
            _first: first,
        }
    }

    fn submit(&self, indices: &[i64]) -> Pending {
        self.network.submit(row(indices), &RunOptions::new())
    }

    fn finish_one_run(&self) {
        assert!(self.device.runs().let_one_through());
    }

    /// Lets everything run, and counts the runs after the first.
    fn finish(&self) -> u64 {
        self.device.runs().open();
        let tally = self.tally();
        assert_eq!((tally.active(), tally.queued()), (0, 0));
        tally.runs() - 1
    }

    fn tally(&self) -> Tally {
        self.host.statistics().total
    }
}

fn row(indices: &[i64]) -> Context {
    let x = Tensor::from_vec(&[1, indices.len()], indices.to_vec());
    Context::from_iter([("x", x.unwrap())])
}

fn y(pending: Pending) -> Result<Vec<i64>, Error> {
    let context = pending.wait().into_result()?;
    let y = context.output("y")?.tensor()?;
    assert_eq!(y.shape(), context.input("x").unwrap().tensor()?.shape());
    Ok(y.to_ints()?)
}

#[test]
fn queued_requests_of_one_shape_run_together() {
    let busy = Busy::new();
    let [a, longer, b] = [&[0, 1][..], &[1, 1, 1], &[2, 2]].map(|x| busy.submit(x));
    assert_eq!(busy.finish(), 2);
    assert_eq!(y(a), Ok(vec![10, 11]));
    assert_eq!(y(longer), Ok(vec![11; 3]));
    assert_eq!(y(b), Ok(vec![12, 12]));
    let tally = busy.tally();
    assert_eq!(tally.count(Outcome::Succeeded), 4);
    assert_eq!((tally.waiting().count(), tally.running().count()), (4, 4));
}

#[test]
fn an_urgent_request_neither_waits_nor_joins() {
    let busy = Busy::new();
    let bulk = busy.submit(&[1]);
    let options = RunOptions::new().with_priority(1);
    let [urgent, next] = [0, 2].map(|x| busy.network.submit(row(&[x]), &options));
    assert_eq!(busy.device.runs().held(), 2);
    assert_eq!(busy.finish(), 3);
    let answers = [urgent, bulk, next].map(|pending| y(pending).unwrap()[0]);
    assert_eq!(answers, [10, 11, 12]);
}

#[test]
fn a_bad_request_fails_alone() {
    let busy = Busy::new();
    let [bad, good] = [7, 1].map(|x| busy.submit(&[x]));
    assert_eq!(busy.finish(), 3);
    assert!(y(bad).unwrap_err().to_string().contains('7'));
    assert_eq!(y(good), Ok(vec![11]));
    assert_eq!(busy.tally().count(Outcome::Failed), 1);
}

#[test]
fn a_member_is_cancelled_or_expires_alone() {
    for expires in [false, true] {
        let busy = Busy::new();
        let soon = Duration::from_millis(if expires { 200 } else { 1 << 30 });
        let options = RunOptions::new().with_timeout(soon);
        let leaving = busy.network.submit(row(&[0]), &options);
        let staying = busy.submit(&[1]);
        busy.finish_one_run();
        if !expires {
            leaving.ticket().cancel();
        }
        let reason = if expires {
            Error::Timeout
        } else {
            Error::Cancelled
        };
        assert_eq!(
            y(leaving),
            Err(reason),
            "it is answered while the batch is held"
        );
        assert_eq!(busy.finish(), 1);
        assert_eq!(y(staying), Ok(vec![11]));
        assert_eq!(busy.device.stopped_runs(), 0);
    }
}

#[test]
fn a_batch_stops_with_its_last_member() {
    let busy = Busy::new();
    let members = [0, 1].map(|x| busy.submit(&[x]));
    busy.finish_one_run();
    drop(members);
    assert_eq!(busy.finish(), 1);
    assert_eq!(busy.device.stopped_runs(), 1);
    assert_eq!(busy.tally().count(Outcome::Cancelled), 2);
    busy.host.remove("main").unwrap();
}

#[test]
fn requests_for_other_outputs_are_not_joined() {
    let busy = Busy::new();
    let only_sum = RunOptions::new().with_fetch(["sum"]);
    let sums = [1, 2].map(|x| busy.network.submit(row(&[x, x]), &only_sum));
    let whole = busy.submit(&[0, 0]);
    assert_eq!(busy.finish(), 2);
    assert_eq!(y(whole), Ok(vec![10, 10]));
    for (pending, sum) in sums.into_iter().zip([22i64, 24]) {
        let context = pending.wait().into_result().unwrap();
        let outputs = Vec::from_iter(context.outputs());
        assert_eq!(outputs, [("sum", &Tensor::vector(vec![sum]).into())]);
    }
}

#[test]
fn only_what_is_proved_and_allowed_is_joined() {
    let mut one_row = Bindings::new();
    one_row.set(&Symbol::named("rows"), 1).unwrap();
    let proved = LoadOptions::new().with_batching(Batching::proved());
    for (axis, options, reason) in [
        (0, proved.clone(), "ReduceSum \"total\" may make one row"),
        (1, proved.with_sizes(one_row), "limited to one row"),
        (1, LoadOptions::new(), "batching is off"),
    ] {
        let busy = Busy::with(graph(axis), options);
        let refusal = busy.network.max_batched_rows().unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
        let _both = [1, 2].map(|x| busy.submit(&[x]));
        assert_eq!(busy.finish(), 2);
    }
}

#[test]
fn an_assumed_batch_whose_outputs_cannot_be_split_runs_singly() {
    let assumed = LoadOptions::new().with_batching(Batching::assumed());
    let busy = Busy::with(graph(0), assumed);
    let [a, b] = [1, 2].map(|x| busy.submit(&[x; 3]));
    assert_eq!(busy.finish(), 3);
    assert_eq!((y(a), y(b)), (Ok(vec![11; 3]), Ok(vec![12; 3])));
}

#[test]
fn strings_and_maps_are_joined_and_split() {
    let mut builder = Builder::new();
    let x = builder
        .input(
            "x",
            TensorType::new(DType::String, [Dim::symbol("rows"), 2.into()]),
        )
        .unwrap();
    let upper = builder.add(Op::Text(TextOp::Uppercase), &[x]).unwrap();
    let numbers = builder.cast(x, DType::F32).unwrap();
    let maps = builder
        .add(
            Op::Map(MapOp::Zip(Tensor::vector(vec![7i64, 8]))),
            &[numbers],
        )
        .unwrap();
    builder.output("upper", upper).unwrap();
    builder.output("maps", maps).unwrap();
    let device = Arc::new(Rigged::new(Arc::new(LocalDevice::new(
        "main",
        Arc::new(Interpreter::new()),
    ))));
    let host = Host::builder()
        .threads(1)
        .devices([device.clone() as Arc<dyn Device>])
        .build()
        .unwrap();
    let options = LoadOptions::new().with_batching(Batching::proved());
    let network = host
        .add("main", builder.finish().unwrap(), &options)
        .unwrap();

    device.runs().close();
    let submit = |k: usize| {
        let x = Tensor::from_strings(&[1, 2], [format!("1e{k}"), "5".to_owned()]).unwrap();
        network.submit(Context::from_iter([("x", x)]), &RunOptions::new())
    };
    let pending = Vec::from_iter((0..5).map(submit));
    device.runs().open();
    for (k, pending) in (0..).zip(pending) {
        let context = pending.wait().into_result().unwrap();
        let upper = context.output("upper").unwrap().tensor().unwrap();
        assert!(upper.strings().unwrap().eq([&*format!("1E{k}"), "5"]));
        let maps = context.output("maps").unwrap().map().unwrap();
        assert_eq!(
            maps.values().as_slice::<f32>().unwrap(),
            [10f32.powi(k), 5.0]
        );
    }
    assert!(device.runs_by_instance().iter().sum::<usize>() < 5);
}
