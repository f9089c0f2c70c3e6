//! Random graphs on random devices give either the unpartitioned results or a typed error.

use tindra_ir::op::UnaryOp;
use tindra_ir::{Bindings, Dim, Graph, Op, Symbol};
use tindra_runtime::{Config, Context, Error, LoadOptions, Mode, PartitionConfig};

use super::modes::footprint;
use crate::cases::operators::expect_as_interpreted;
use crate::cases::{Checked, Subject};
use crate::fixtures::Sketch;
use crate::random::Random;
use crate::rig::{Rig, two_threads};

cases! { "partitions": random_graphs_run_rightly_on_random_devices }

const SEEDS: u64 = 120;
const ROWS: usize = 3;
const WIDTH: usize = 8;

fn random_graphs_run_rightly_on_random_devices(subject: &Subject) -> Checked {
    let mut cut = 0;
    for seed in 0..SEEDS {
        let partitions = try_one(subject, &mut Random::new(seed))
            .map_err(|error| format!("seed {seed}: {error}"))?;
        if partitions > 1 {
            cut += 1;
        }
    }
    assert!(
        cut > SEEDS / 4,
        "only {cut} graphs ran in several partitions"
    );
    Ok(())
}

/// Returns the number of partitions that ran.
fn try_one(subject: &Subject, random: &mut Random) -> Checked<usize> {
    let nodes = 2 + random.below(12);
    let graph = random_graph(random, nodes)?;
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("rows"), ROWS)?;
    let options = LoadOptions::new()
        .with_sizes(sizes)
        .with_slots(1 + random.below(3))
        .with_optimize(random.one_in(2));

    // Draw the devices, with memory around what the whole graph needs on one.
    let whole = footprint(subject, graph.clone(), options.clone())?[0];
    let count = 1 + random.below(4);
    let has_two_backends = random.one_in(2);
    let is_limited = random.one_in(2);
    let devices = subject.rigged(count).enumerate().map(|(index, device)| {
        let is_second_backend = has_two_backends && index % 2 == 1;
        let device = device.with_backend_name(if is_second_backend { "B" } else { "A" });
        let bytes = (whole as f64 * random.between(0.5, 2.5)) as usize;
        if is_limited {
            device.with_info(move |info| info.with_memory(bytes))
        } else {
            device
        }
    });
    let rig = Rig::new(two_threads(), devices)?;

    // Draw how the graph is cut and how its values travel.
    let mut options = options
        .with_partitioning(random_mode(random, nodes, count))
        .with_peer_transfers(random.one_in(2))
        .with_resident_transfers(random.one_in(2))
        .with_saturation(random.one_in(3))
        .with_replication(1 + usize::from(random.one_in(5)));
    if has_two_backends {
        options = options.with_denied("A", [["Add", "Neg", "MatMul"][random.below(3)]]);
    }

    // The host may refuse the graph. If it takes it, the results must be the interpreter's.
    let partitions = match rig.host.add("main", graph.clone(), &options) {
        Err(Error::Partition(_) | Error::OutOfMemory { .. } | Error::Unsupported(_)) => 0,
        added => {
            let network = added?;
            let mut context = Context::new();
            for device in rig.host.statistics().devices {
                assert!(
                    device
                        .memory_limit
                        .is_none_or(|limit| device.memory_reserved <= limit)
                );
            }
            for _ in 0..3 {
                context.set_input("x", random.floats(&[ROWS, WIDTH], -1.0, 1.0)?);
                expect_as_interpreted(subject, &network, &graph, &mut context)?;
            }
            let partitions = network.partitions()?.len();
            rig.host.remove("main")?;
            partitions
        }
    };
    rig.assert_empty();
    Ok(partitions)
}

/// Nodes are named by their numbers. Outputs may repeat, be read by other nodes, or be the input.
fn random_graph(random: &mut Random, nodes: usize) -> Checked<Graph> {
    let (mut sketch, x) = Sketch::with_input([Dim::symbol("rows"), WIDTH.into()])?;
    let mut values = vec![x];
    for name in (0..nodes).map(|node| node.to_string()) {
        // One operand is among the latest values, so that graphs grow deep.
        let age = random.below(values.len().min(3));
        let a = values[values.len() - 1 - age];
        let b = values[random.below(values.len())];
        values.push(match random.below(4) {
            0 => sketch.node(&name, Op::Unary(UnaryOp::Neg), &[a])?,
            1 => sketch.add(&name, a, b)?,
            _ => {
                let weights = sketch.constant(random.floats(&[WIDTH, WIDTH], -0.4, 0.4)?)?;
                sketch.matmul(&name, a, weights)?
            }
        });
    }
    sketch.0.output("last", values[nodes])?;
    for output in 0..random.below(4) {
        sketch.0.output(
            &format!("extra{output}"),
            values[random.below(values.len())],
        )?;
    }
    Ok(sketch.0.finish()?)
}

fn random_mode(random: &mut Random, nodes: usize, devices: usize) -> Mode {
    match random.below(3) {
        0 => Mode::Automatic,
        1 => Mode::Balanced,
        _ => {
            let count = nodes.min(2 + random.below(4));
            let partition = |index| {
                PartitionConfig::new(&format!("p{index}"))
                    .with_logical_devices([random.below(devices)])
            };
            let mut config = Config::new((0..count).map(partition).collect::<Vec<_>>());
            // Each partition gets a run of consecutive nodes.
            for node in 0..nodes {
                config = config.with_node(&node.to_string(), node * count / nodes);
            }
            Mode::Configured(config)
        }
    }
}
