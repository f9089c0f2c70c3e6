use std::sync::Arc;

use tindra_ir::op::BinaryOp;
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, NodeId, Op, Symbol, TensorType};
use tindra_partitioner::{
    BackendSpec, Capabilities, Cost, DeviceSpec, Error, Memory, Mode, Partitioner,
};

use crate::fixtures::{devices_of, logical_devices, node_counts, products, w4};

#[test]
fn a_graph_is_cut_only_if_it_does_not_fit() {
    assert_eq!(
        node_counts(&devices_of(&[1_000_000; 2]).partition(w4()).unwrap()),
        [4]
    );
    let plan = devices_of(&[40_000; 2]).partition(w4()).unwrap();
    assert_eq!(
        (node_counts(&plan), logical_devices(&plan)),
        (vec![2, 2], vec![&[0][..], &[1]])
    );
    assert_eq!(
        plan.partitions()[0]
            .outline()
            .footprint()
            .unwrap()
            .bytes(1, 1),
        2 * 16_384 + 3 * 256
    );
}

#[test]
fn too_little_memory_gives_the_need_and_the_limit() {
    let error = devices_of(&[40_000]).partition(w4()).unwrap_err();
    assert!(
        matches!(
            error,
            Error::OutOfMemory {
                needed: 65_536..70_000,
                limit: 40_000,
                ..
            }
        ),
        "{error}"
    );
    let error = devices_of(&[10_000; 8]).partition(w4()).unwrap_err();
    let is_one_node = |what: &str, needed| what == "MatMul \"m0\"" && needed == 16_384 + 512;
    assert!(matches!(
        error,
        Error::OutOfMemory { ref what, needed, limit: 10_000, .. }
            if is_one_node(what, needed)
    ));
}

#[test]
fn saturation_copies_the_plan() {
    let saturated = |memory: &[usize], cap| {
        devices_of(memory)
            .with_saturation_up_to(cap)
            .partition(w4())
            .unwrap()
    };
    assert_eq!(
        logical_devices(&saturated(&[40_000; 5], usize::MAX)),
        [[0, 2], [1, 3]]
    );
    assert_eq!(logical_devices(&saturated(&[40_000; 5], 3)), [[0], [1]]);
    assert_eq!(
        logical_devices(&saturated(&[90_000, 1000, 90_000], usize::MAX)),
        [[0, 1]]
    );
}

#[test]
fn balancing_cuts_a_graph_that_fits() {
    assert_eq!(
        node_counts(
            &devices_of(&[1_000_000; 2])
                .with_mode(Mode::Balanced)
                .partition(w4())
                .unwrap()
        ),
        [2, 2]
    );
}

#[test]
fn each_node_goes_to_the_first_backend_that_takes_it() {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [3]))
        .unwrap();
    let y = [BinaryOp::Add, BinaryOp::Pow, BinaryOp::Add]
        .into_iter()
        .fold(x, |x, op| {
            let y = builder.binary(op, x, x).unwrap();
            builder.name_value(y, &op.name().to_lowercase());
            y
        });
    builder.output("y", y).unwrap();
    let graph = builder.finish().unwrap();

    for a in [
        BackendSpec::new("A").with_denied(["Pow"]),
        BackendSpec::new("A").with_allowed(["Add"]),
    ] {
        let devices = [
            DeviceSpec::new("a", &a),
            DeviceSpec::new("b", &BackendSpec::new("B")),
        ];
        let plan = Partitioner::new(devices.clone())
            .partition(graph.clone())
            .unwrap();
        let backends: Vec<_> = plan
            .partitions()
            .iter()
            .map(|partition| partition.outline().backend())
            .collect();
        assert_eq!(
            (backends, logical_devices(&plan)),
            (vec!["A", "B", "A"], vec![&[0][..], &[1], &[0]])
        );

        let error = Partitioner::new([devices[0].clone()])
            .partition(graph.clone())
            .unwrap_err();
        assert!(
            matches!(&error, Error::Unsupported(nodes) if nodes[0].starts_with("Pow \"pow\"")),
            "{error}"
        );
    }
}

#[test]
fn a_cut_moves_to_where_fewest_bytes_cross() {
    let graph = products(1.into(), &[64, 64, 8, 64, 64, 64]);
    assert_eq!(
        node_counts(&devices_of(&[40_000; 2]).partition(graph).unwrap()),
        [2, 3]
    );
}

#[test]
fn limited_memory_needs_a_bound_for_each_symbol() {
    let graph = || products(Dim::symbol("batch"), &[64; 5]);
    assert_eq!(
        devices_of(&[40_000; 2]).partition(graph()).unwrap_err(),
        Error::Unbounded("batch".into())
    );
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("batch"), 4).unwrap();
    let bounded = devices_of(&[40_000; 4]).with_sizes(sizes);
    assert_eq!(node_counts(&bounded.partition(graph()).unwrap()), [2, 2]);
    assert_eq!(
        node_counts(&bounded.clone().with_slots(3).partition(graph()).unwrap()),
        [1; 4]
    );
    assert_eq!(
        node_counts(&bounded.with_replication(3).partition(graph()).unwrap()),
        [1; 4]
    );
}

/// Holds weights at twice their size, and runs `m0` three times as slowly as its size suggests.
struct Quirky;

impl Capabilities for Quirky {
    fn memory(&self, graph: &Graph, _: &Bindings) -> Result<Memory, String> {
        Ok(Memory::new(
            graph
                .nodes()
                .filter(|&node| matches!(graph.op(node), Op::Constant(_)))
                .count()
                * 32_768,
            0,
        ))
    }

    fn cost(&self, graph: &Graph, node: NodeId, estimate: Cost) -> Cost {
        if graph.label(node) == Some("m0") {
            Cost::new(0.0, 3.0 * estimate.bytes())
        } else {
            estimate
        }
    }
}

#[test]
fn the_backend_has_the_last_word_on_memory_and_time() {
    let backend = BackendSpec::new("quirky").with_capabilities(Arc::new(Quirky));
    let counts = |count, bytes, mode| {
        let devices = vec![DeviceSpec::new("d", &backend).with_memory(bytes); count];
        node_counts(
            &Partitioner::new(devices)
                .with_mode(mode)
                .partition(w4())
                .unwrap(),
        )
    };
    assert_eq!(counts(4, 40_000, Mode::Automatic), [1; 4]);
    assert_eq!(counts(2, 1_000_000, Mode::Balanced), [1, 3]);
    assert_eq!(counts(2, 70_000, Mode::Balanced), [2, 2]);
}

#[test]
fn balancing_gives_a_device_several_stretches_where_that_pays() {
    let graph = products(1.into(), &[128, 256, 256, 128]);
    let plan = devices_of(&[1 << 30; 2])
        .with_mode(Mode::Balanced)
        .partition(graph)
        .unwrap();
    assert_eq!(logical_devices(&plan), [[0], [1], [0]]);
}

#[test]
fn unlimited_memory_is_not_measured_unless_asked() {
    let partitioner = Partitioner::new([DeviceSpec::new("d", &BackendSpec::new("cpu"))]);
    let plan = partitioner.partition(w4()).unwrap();
    assert_eq!(
        (plan.slots(), plan.partitions()[0].outline().footprint()),
        (None, None)
    );
    let plan = partitioner
        .with_measured_footprints(true)
        .partition(w4())
        .unwrap();
    assert_eq!(
        plan.partitions()[0]
            .outline()
            .footprint()
            .unwrap()
            .constants(),
        65_536
    );
}

#[test]
fn bad_settings_are_errors() {
    let stalled = Partitioner::new([DeviceSpec::new(
        "d",
        &BackendSpec::new("cpu").with_speed(0.0, f64::NAN),
    )]);
    let roomy = || devices_of(&[1 << 20]);
    for partitioner in [
        devices_of(&[]),
        roomy().with_slots(0),
        roomy().with_replication(0),
        stalled,
    ] {
        assert!(matches!(
            partitioner.partition(w4()),
            Err(Error::Settings(_))
        ));
    }
}

#[test]
fn a_size_that_depends_on_data_is_left_out_and_may_cross_a_cut() {
    use tindra_ir::{Builder, DType, Op, Tensor, TensorType};

    // The indices of the nonzero elements, times two matrices that no one device has room for.
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [64]))
        .unwrap();
    let indices = builder.add(Op::NonZero, &[x]).unwrap();
    let indices = builder.cast(indices, DType::F32).unwrap();
    let mut y = builder.transpose(indices, &[1, 0]).unwrap();
    for shape in [[1, 64], [64, 64], [64, 64]] {
        let weights = Tensor::zeros(DType::F32, &shape).unwrap();
        let weights = builder.constant(weights).unwrap();
        y = builder.matmul(y, weights).unwrap();
    }
    builder.output("y", y).unwrap();
    let graph = builder.finish().unwrap();

    let whole = crate::fixtures::devices_of(&[40_000])
        .partition(graph.clone())
        .unwrap();
    let footprint = whole.partitions()[0].outline().footprint().unwrap();
    assert_eq!((footprint.constants(), footprint.per_slot()), (33_024, 256));
    let cut = crate::fixtures::devices_of(&[20_000; 2])
        .partition(graph)
        .unwrap();
    assert_eq!(cut.partitions().len(), 2);
}
