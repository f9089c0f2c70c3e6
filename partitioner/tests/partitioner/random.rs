//! Random graphs on random devices give a valid plan that computes the same, or a typed error.
//!
//! Graphs are run on hashes in place of tensors: equal hashes mean the same operators on the same
//! operands.

use std::hash::{DefaultHasher, Hash, Hasher};

use proptest::prelude::*;
use tindra_ir::op::{BinaryOp, UnaryOp};
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, Op, Symbol, Tensor, TensorType};
use tindra_partitioner::{
    BackendSpec, Config, DeviceSpec, Error, Mode, PartitionConfig, Partitioner, Plan, Source,
    validate,
};

use crate::fixtures::seeded;

fn graph(recipes: &[(u8, usize, usize)]) -> tindra_ir::Result<Graph> {
    let mut builder = Builder::new();
    let shape = [Dim::symbol("n"), 16.into()];
    let mut values = vec![builder.input("x", TensorType::new(DType::F32, shape.clone()))?];
    let weights = |seed: usize| Tensor::from_vec(&[16, 16], vec![seed as f32; 256]);
    let shared = builder.constant(weights(99)?)?;
    for (index, &(kind, a, b)) in recipes.iter().enumerate() {
        let [a, b] = [a, b].map(|back| values[values.len() - 1 - back % values.len()]);
        let value = match kind {
            0 => builder.unary(UnaryOp::Exp, a)?,
            1 => builder.binary(BinaryOp::Sub, a, b)?,
            2 => builder.matmul(a, shared)?,
            3 => {
                let flat = builder.reshape(a, &[(-1).into()])?;
                let flat = builder.unary(UnaryOp::Neg, flat)?;
                builder.reshape(flat, &shape)?
            }
            4 => {
                builder.output(&format!("v{index}"), if a == b { shared } else { a })?;
                continue;
            }
            _ => {
                let own = builder.constant(weights(index)?)?;
                builder.matmul(a, own)?
            }
        };
        values.push(value);
    }
    for node in builder.graph().nodes() {
        builder.name_node(node, &format!("v{}", node.index()));
    }
    builder.output("y", values[values.len() - 1])?;
    builder.finish()
}

fn run(graph: &Graph, inputs: &[u64]) -> Vec<u64> {
    let mut hashes = vec![0; graph.values().len()];
    graph
        .inputs()
        .iter()
        .zip(inputs)
        .for_each(|(input, &hash)| hashes[input.index()] = hash);
    for node in graph.nodes() {
        let mut hasher = DefaultHasher::new();
        match graph.op(node) {
            Op::Constant(constant) => constant.load().unwrap().bytes().hash(&mut hasher),
            op => format!("{op:?}").hash(&mut hasher),
        }
        graph
            .operands(node)
            .iter()
            .for_each(|operand| hashes[operand.index()].hash(&mut hasher));
        hashes[graph.results(node)[0].index()] = hasher.finish();
    }
    graph
        .outputs()
        .iter()
        .map(|output| hashes[output.index()])
        .collect()
}

fn run_plan(plan: &Plan, inputs: &[u64]) -> Vec<u64> {
    let fetch = |sources: &[Source], results: &[Vec<u64>]| -> Vec<u64> {
        let one = |source: &Source| match *source {
            Source::Input(index) => inputs[index],
            Source::Output { partition, output } => results[partition][output],
            _ => 0,
        };
        sources.iter().map(one).collect()
    };
    let mut results = Vec::new();
    for partition in plan.partitions() {
        assert_eq!(partition.inputs().len(), partition.graph().inputs().len());
        results.push(run(partition.graph(), &fetch(partition.inputs(), &results)));
    }
    fetch(plan.outputs(), &results)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_plan_is_valid_and_computes_the_same(
        recipes in prop::collection::vec((0..8u8, 0..4usize, 0..4usize), 0..14),
        devices in prop::collection::vec(
            (any::<bool>(), prop::option::weighted(0.8, 2000..9000usize)),
            1..5,
        ),
        mode in 0..3u8,
        cut in 0..20usize,
        saturate: bool,
    ) {
        let graph = graph(&recipes)?;
        let backends = [BackendSpec::new("all"), BackendSpec::new("some").with_denied(["Exp"])];
        let devices: Vec<DeviceSpec> = devices.iter().map(|&(picky, memory)| {
            let device = DeviceSpec::new("d", &backends[usize::from(picky)]);
            memory.into_iter().fold(device, DeviceSpec::with_memory)
        }).collect();
        let mut config = Config::new(["tail", "head"].map(PartitionConfig::new));
        for node in graph.nodes().take(cut + 1) {
            config = config.with_node(graph.label(node).unwrap(), 1);
        }
        let modes = [Mode::Automatic, Mode::Balanced, Mode::Configured(config)];
        let mode = modes[usize::from(mode)].clone();
        let mut sizes = Bindings::new();
        sizes.set(&Symbol::named("n"), 2)?;
        let mut partitioner = Partitioner::new(devices.clone()).with_mode(mode).with_sizes(sizes);
        if saturate {
            partitioner = partitioner.with_saturation_up_to(usize::MAX);
        }

        let plan = match partitioner.partition(graph.clone()) {
            Ok(plan) => plan,
            Err(Error::OutOfMemory { needed, limit, .. }) => {
                prop_assert!(needed > limit);
                return Ok(());
            }
            Err(Error::Unsupported(_) | Error::Isolated(_)) => return Ok(()),
            Err(error) => panic!("{error}"),
        };
        prop_assert_eq!(run_plan(&plan, &[7]), run(&graph, &[7]));
        let outlines = |plan: &Plan| {
            let partitions = plan.partitions().iter();
            partitions.map(|partition| partition.outline().clone()).collect::<Vec<_>>()
        };
        validate::all(&outlines(&plan), &devices, plan.slots().unwrap_or(1), false)?;
        prop_assert_eq!(outlines(&plan), outlines(&partitioner.partition(graph)?));
        for partition in plan.partitions() {
            let (graph, outline) = (partition.graph(), partition.outline());
            let has_exp = graph.nodes().any(|node| graph.op(node).name() == "Exp");
            prop_assert!(outline.backend() == "all" || !has_exp);
            let constants = graph.values().filter_map(|value| graph.constant(value));
            let held: usize = constants.map(|constant| constant.byte_length()).sum();
            prop_assert!(outline.footprint().is_none_or(|footprint| footprint.constants() == held));
        }
    }
}
