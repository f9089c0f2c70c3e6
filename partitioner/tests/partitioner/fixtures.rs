use proptest::test_runner::{Config, RngSeed};
use tindra_ir::{Builder, DType, Dim, Graph, Op, Tensor, TensorType};
use tindra_partitioner::{BackendSpec, DeviceSpec, Partitioner, Plan};

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Chained MatMuls named m0, m1, …, whose results are named y0, y1, … and have the widths after
/// the first.
pub fn products(rows: Dim, widths: &[usize]) -> Graph {
    let mut builder = Builder::new();
    let mut x = builder
        .input("x", TensorType::new(DType::F32, [rows, widths[0].into()]))
        .unwrap();
    for (index, shape) in widths.windows(2).enumerate() {
        let weights = Tensor::from_vec(shape, vec![index as f32; shape[0] * shape[1]]).unwrap();
        let weights = builder.constant(weights).unwrap();
        x = builder.matmul(x, weights).unwrap();
        builder.name_node(builder.graph().producer(x).unwrap(), &format!("m{index}"));
        builder.name_value(x, &format!("y{index}"));
    }
    builder.output("y", x).unwrap();
    builder.finish().unwrap()
}

pub fn w4() -> Graph {
    products(1.into(), &[64; 5])
}

/// Devices d0, d1, … of backend `cpu`, and one slot.
pub fn devices_of(memory: &[usize]) -> Partitioner {
    let backend = BackendSpec::new("cpu");
    let device =
        |(index, &bytes)| DeviceSpec::new(&format!("d{index}"), &backend).with_memory(bytes);
    Partitioner::new(memory.iter().enumerate().map(device)).with_slots(1)
}

/// By partition: how many nodes it has, beside constants.
pub fn node_counts(plan: &Plan) -> Vec<usize> {
    let count = |graph: &Graph| {
        graph
            .nodes()
            .filter(|&node| !matches!(graph.op(node), Op::Constant(_)))
            .count()
    };
    plan.partitions()
        .iter()
        .map(|partition| count(partition.graph()))
        .collect()
}

pub fn logical_devices(plan: &Plan) -> Vec<&[usize]> {
    plan.partitions()
        .iter()
        .map(|partition| partition.outline().logical_devices())
        .collect()
}
