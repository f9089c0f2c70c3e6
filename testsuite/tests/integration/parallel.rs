//! The parallel device on particular devices: its routes, its bounds, and operators that not every
//! backend has.

use std::sync::Arc;
use std::time::Duration;

use tindra_interpreter::Interpreter;
use tindra_ir::op::{BinaryOp, SequenceOp};
use tindra_ir::{Builder, DType, Dim, Op, Tensor, TensorType};
use tindra_runtime::parallel::{Operand, ParallelDevice, ParallelTensor};
use tindra_runtime::{Device, Error, Host, LoadOptions, LocalDevice};
use tindra_testsuite::devices::{Accelerator, Fault, Rigged};

fn local(name: &str) -> LocalDevice {
    LocalDevice::new(name, Arc::new(Interpreter::new()))
}

fn accelerator(name: &str) -> Arc<Accelerator> {
    Arc::new(Accelerator::new(name, Arc::new(Interpreter::new())))
}

fn over(threads: usize, devices: [Arc<dyn Device>; 2]) -> (Host, ParallelDevice) {
    let host = Host::builder()
        .threads(threads)
        .devices(devices)
        .build()
        .unwrap();
    let parallel = ParallelDevice::new(&host, ["a", "b"]).unwrap();
    (host, parallel)
}

fn rigged(threads: usize) -> ([Arc<Rigged>; 2], ParallelDevice) {
    let [a, b] = ["a", "b"].map(|name| Arc::new(Rigged::new(Arc::new(local(name)))));
    ([a.clone(), b.clone()], over(threads, [a, b]).1)
}

fn floats(elements: &[f32]) -> Tensor {
    Tensor::vector(elements.to_vec())
}

fn add_one(parallel: &ParallelDevice, x: &ParallelTensor) -> Result<ParallelTensor, Error> {
    parallel.binary(BinaryOp::Add, x, Tensor::scalar(1f32))
}

fn doubled_sum(parallel: &ParallelDevice) {
    let v = parallel.pack([floats(&[1.0]), floats(&[2.0])]).unwrap();
    let sum = parallel
        .sum(&parallel.binary(BinaryOp::Add, &v, &v).unwrap())
        .unwrap();
    assert_eq!(
        parallel.unpack(&sum).unwrap(),
        [floats(&[6.0]), floats(&[6.0])]
    );
}

fn copies(card: &Accelerator) -> [usize; 3] {
    [
        card.traffic().uploads,
        card.traffic().downloads,
        card.traffic().from_peers,
    ]
}

#[test]
fn tensors_stay_on_their_devices_and_sums_go_between_peers() {
    let (a, b) = (accelerator("a"), accelerator("b"));
    doubled_sum(&over(1, [a.clone(), b.clone()]).1);
    assert_eq!([copies(&a), copies(&b)], [[1, 1, 1]; 2]);
}

#[test]
fn devices_of_different_kinds_sum_through_the_host() {
    let b = accelerator("b");
    doubled_sum(&over(0, [Arc::new(local("a")), b.clone()]).1);
    assert_eq!(copies(&b), [2, 2, 0]);
}

#[test]
fn sizes_in_plain_operands_are_compiled_in_for_fixed_shapes() {
    let (_, parallel) = over(1, [accelerator("a"), accelerator("b")]);
    let v = parallel.broadcast(floats(&[1.0, 2.0])).unwrap();
    for shape in [[2, 1], [1, 2]] {
        let operands = [
            Operand::from(&v),
            Tensor::vector(shape.map(|size| size as i64).to_vec()).into(),
        ];
        let reshaped = parallel
            .apply(Op::Reshape { zero_copies: false }, operands)
            .unwrap()
            .remove(0);
        assert_eq!(
            parallel.unpack(&reshaped).unwrap()[1],
            floats(&[1.0, 2.0]).reshape(&shape).unwrap()
        );
    }
    let refused = parallel.apply(Op::NonZero, [&v]);
    assert!(matches!(refused, Err(Error::Unsupported(why)) if why.contains("device \"a\"")));
}

#[test]
fn sizes_that_depend_on_data_are_checked_on_the_device() {
    let (_, parallel) = rigged(1);
    let found = |b: &[f32]| {
        parallel
            .apply(
                Op::NonZero,
                [parallel
                    .pack([floats(&[0.0, 1.0, 1.0]), floats(b)])
                    .unwrap()],
            )
            .unwrap()
            .remove(0)
    };
    let agreeing = found(&[1.0, 0.0, 1.0]);
    assert!(
        agreeing
            .types()
            .all(|ty| ty.shape() == Some(&[1.into(), Dim::UNKNOWN]))
    );
    let sum = parallel.unpack(&parallel.sum(&agreeing).unwrap()).unwrap();
    assert_eq!(sum[1], Tensor::from_vec(&[1, 2], vec![1i64, 4]).unwrap());
    let would_broadcast = parallel.sum(&found(&[0.0, 0.0, 1.0])).unwrap();
    assert!(matches!(
        parallel.unpack(&would_broadcast),
        Err(Error::Device { .. })
    ));
}

#[test]
fn a_graph_takes_an_uneven_batch_and_reserves_its_weights() {
    let mut builder = Builder::new();
    let x = builder
        .input(
            "x",
            TensorType::new(DType::F32, [Dim::symbol("n"), 100.into()]),
        )
        .unwrap();
    let weights = builder.constant(floats(&[1.0; 100])).unwrap();
    let y = builder.matmul(x, weights).unwrap();
    builder.output("y", y).unwrap();
    let graph = builder.finish().unwrap();

    let (host, parallel) = over(
        1,
        [Arc::new(local("a")), Arc::new(local("b").with_memory(700))],
    );
    let program = parallel
        .compile(graph.clone(), &LoadOptions::new())
        .unwrap();
    let second = parallel.compile(graph, &LoadOptions::new());
    assert!(matches!(
        second,
        Err(Error::OutOfMemory {
            needed: 400,
            limit: 300,
            ..
        })
    ));
    assert!(
        host.statistics()
            .devices
            .iter()
            .all(|device| device.memory_reserved == 400)
    );

    let batch = parallel
        .pack([3, 2].map(|n| floats(&vec![2.0; n * 100]).reshape(&[n, 100]).unwrap()))
        .unwrap();
    let y = program.run([batch]).unwrap().remove(0);
    assert_eq!(format!("{y:?}"), "ParallelTensor(f32[3], f32[2])");
    assert_eq!(
        parallel.unpack(&y).unwrap(),
        [floats(&[200.0; 3]), floats(&[200.0; 2])]
    );
}

#[test]
fn the_queue_is_bounded_and_a_failure_runs_down_it_without_recursing() {
    for threads in [0, 1] {
        let ([a, _], parallel) = rigged(threads);
        let (mut x, impatient) = (
            parallel.broadcast(floats(&[0.0])).unwrap(),
            parallel.clone().with_timeout(Duration::ZERO),
        );
        a.runs().close();
        for _ in 0..256 {
            x = add_one(&parallel, &x).unwrap();
        }
        assert_eq!(add_one(&impatient, &x).unwrap_err(), Error::Timeout);
        a.set_fault(Some(Fault::Run));
        let small_stack = std::thread::Builder::new().stack_size(128 << 10);
        small_stack
            .spawn(move || a.runs().open())
            .unwrap()
            .join()
            .unwrap();
        assert!(matches!(parallel.unpack(&x), Err(Error::Device { device, .. }) if device == "a"));
    }
}

#[test]
fn a_chain_may_be_longer_than_the_queue() {
    for threads in [0, 2] {
        let (_, parallel) = rigged(threads);
        let start = parallel.pack([floats(&[0.0]), floats(&[0.5])]).unwrap();
        let end = (0..2000).fold(start, |x, _| add_one(&parallel, &x).unwrap());
        assert_eq!(
            parallel.unpack(&end).unwrap(),
            [floats(&[2000.0]), floats(&[2000.5])]
        );
    }
}

#[test]
fn only_the_latest_operators_stay_loaded() {
    let ([a, _], parallel) = rigged(0);
    let often = parallel.broadcast(floats(&[])).unwrap();
    for length in 1..=100 {
        add_one(
            &parallel,
            &parallel.broadcast(floats(&vec![0.0; length])).unwrap(),
        )
        .unwrap();
        add_one(&parallel, &often).unwrap();
    }
    parallel.synchronize().unwrap();
    assert_eq!((a.loaded(), a.compilations()), (64, 101));
}

#[test]
fn misuse_is_refused() {
    let (host, parallel) = over(1, [Arc::new(local("a")), Arc::new(local("b"))]);
    for names in [&[][..], &["a", "a"], &["a", "c"]] {
        assert!(matches!(
            ParallelDevice::new(&host, names),
            Err(Error::Settings(_))
        ));
    }
    let v = parallel.indices().unwrap();
    assert!(matches!(add_one(&parallel, &v), Err(Error::Ir(_))));
    assert!(matches!(
        parallel.apply(Op::Binary(BinaryOp::Add), [&v]),
        Err(Error::Ir(_))
    ));
    assert!(matches!(
        parallel.apply(Op::Sequence(SequenceOp::Construct(DType::I64)), [&v]),
        Err(Error::Unsupported(_))
    ));
    host.shut_down();
    assert_eq!(parallel.unpack(&v), Err(Error::ShutDown));
}
