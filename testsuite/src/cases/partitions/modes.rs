//! The partitioner's modes, with the real backend's footprints, loaded and run.

use tindra_ir::{Bindings, Dim, Graph, Op, Symbol};
use tindra_runtime::{
    Config, Context, Error, LoadOptions, Mode, Network, PartitionConfig, RunOptions,
};

use crate::cases::operators::expect_as_interpreted;
use crate::cases::{Checked, Subject};
use crate::fixtures::{SQUARES, Sketch, X, assert_y, context, powers, products, square};
use crate::random::Random;
use crate::rig::{Rig, expect, two_threads};

cases! { "partitions":
    a_graph_is_cut_only_when_it_does_not_fit,
    too_little_memory_is_an_error,
    saturation_copies_the_whole_cut,
    balancing_cuts_a_graph_that_fits,
    nodes_go_to_the_first_backend_that_takes_them,
    a_wrong_configuration_is_named,
    limited_memory_needs_every_size,
    networks_share_limited_memory,
    a_partition_is_told_sizes_that_its_inputs_lack,
}

fn one_slot() -> LoadOptions {
    LoadOptions::new().with_slots(1).with_optimize(false)
}

/// The bytes that a graph takes on one device.
pub(super) fn footprint(
    subject: &Subject,
    graph: Graph,
    options: LoadOptions,
) -> Checked<Vec<usize>> {
    let network =
        subject
            .rig(2)?
            .host
            .add("measured", graph, &options.with_measured_footprints(true))?;
    Ok(network
        .partitions()?
        .iter()
        .map(|partition| partition.bytes)
        .collect())
}

/// Devices with room for two of the four products: 40,000 bytes, unless the backend needs more.
fn small_devices(subject: &Subject, count: usize) -> Checked<Rig> {
    subject.rig_with_memory(
        count,
        footprint(subject, products(2)?, one_slot())?[0].max(40_000),
    )
}

/// Checks that four products were cut into these numbers of nodes, and still give the same result.
fn expect_cut(subject: &Subject, network: &Network, nodes: &[usize]) -> Checked {
    let partitions = network.partitions()?;
    let seconds: f64 = partitions
        .iter()
        .map(|partition| partition.estimated_seconds)
        .sum();
    // The products cost the same, so a partition's share of the time tells how many it has.
    let shares = partitions
        .iter()
        .map(|partition| (4.0 * partition.estimated_seconds / seconds).round() as usize);
    assert_eq!(shares.collect::<Vec<_>>(), nodes);
    let mut context = Context::from_iter([("x", Random::new(1).floats(&[1, 64], -1.0, 1.0)?)]);
    expect_as_interpreted(subject, network, &products(4)?, &mut context)
}

fn a_graph_is_cut_only_when_it_does_not_fit(subject: &Subject) -> Checked {
    let roomy = subject.rig_with_memory(
        2,
        footprint(subject, products(4)?, one_slot())?[0].max(1_000_000),
    )?;
    expect_cut(
        subject,
        &roomy.host.add("main", products(4)?, &one_slot())?,
        &[4],
    )?;
    let tight = small_devices(subject, 2)?;
    let network = tight.host.add("main", products(4)?, &one_slot())?;
    expect_cut(subject, &network, &[2, 2])
}

fn too_little_memory_is_an_error(subject: &Subject) -> Checked {
    let rig = small_devices(subject, 1)?;
    let refused = rig.host.add("main", products(4)?, &one_slot());
    assert!(
        matches!(refused, Err(Error::OutOfMemory { needed, limit, .. }) if needed > limit),
        "{refused:?}"
    );
    rig.assert_empty();
    Ok(())
}

fn saturation_copies_the_whole_cut(subject: &Subject) -> Checked {
    let rig = small_devices(subject, 5)?;
    let network = rig
        .host
        .add("main", products(4)?, &one_slot().with_saturation(true))?;
    assert!(
        network
            .partitions()?
            .iter()
            .all(|partition| partition.devices.len() == 2)
    );
    assert_eq!(
        rig.devices
            .iter()
            .filter(|device| device.loaded() == 1)
            .count(),
        4
    );
    expect_cut(subject, &network, &[2, 2])
}

fn balancing_cuts_a_graph_that_fits(subject: &Subject) -> Checked {
    let rig = subject.rig_with_memory(2, 1 << 26)?;
    let options = one_slot().with_partitioning(Mode::Balanced);
    let network = rig.host.add("main", products(4)?, &options)?;
    expect_cut(subject, &network, &[2, 2])?;
    assert_eq!(rig.runs(), [1, 1]);
    Ok(())
}

fn two_backends(subject: &Subject, count: usize) -> Checked<Rig> {
    Rig::new(
        two_threads(),
        subject
            .rigged(count)
            .zip(["A", "B"])
            .map(|(device, name)| device.with_backend_name(name)),
    )
}

fn nodes_go_to_the_first_backend_that_takes_them(subject: &Subject) -> Checked {
    let (mut sketch, x) = Sketch::with_input([3])?;
    let doubled = sketch.add("doubled", x, x)?;
    let squared = sketch.pow("squared", doubled, 2.0)?;
    let y = sketch.add("sum", squared, x)?;
    let graph = sketch.finish(y)?;
    let options = one_slot().with_denied("A", ["Pow"]);

    let network = two_backends(subject, 2)?
        .host
        .add("main", graph.clone(), &options)?;
    assert!(
        network
            .partitions()?
            .iter()
            .map(|partition| partition.outline.backend())
            .eq(["A", "B", "A"])
    );
    expect(&network, &[5.0, 18.0, 39.0])?;
    let refused = two_backends(subject, 1)?.host.add("main", graph, &options);
    assert!(matches!(refused, Err(Error::Unsupported(message)) if message.contains("squared")));
    Ok(())
}

fn a_wrong_configuration_is_named(subject: &Subject) -> Checked {
    let rig = subject.rig(2)?;
    for (node, partition) in [("pow0", 3), ("nowhere", 0)] {
        let config = Config::new(["p0", "p1"].map(PartitionConfig::new)).with_node(node, partition);
        let refused = rig.host.add(
            "main",
            square()?,
            &LoadOptions::new().with_partitioning(Mode::Configured(config)),
        );
        assert!(
            matches!(refused, Err(Error::Partition(error)) if error.to_string().contains(node))
        );
    }
    rig.assert_empty();
    Ok(())
}

fn limited_memory_needs_every_size(subject: &Subject) -> Checked {
    let rig = subject.rig_with_memory(1, 1 << 26)?;
    let refused = rig.host.add(
        "main",
        powers(Dim::symbol("length"), &[2.0])?,
        &LoadOptions::new(),
    );
    assert!(refused.is_err_and(|error| error.to_string().contains("length")));
    Ok(())
}

fn networks_share_limited_memory(subject: &Subject) -> Checked {
    let rig = subject.rig_with_memory(2, footprint(subject, square()?, one_slot())?[0])?;
    let add = |name| square().map(|graph| rig.host.add(name, graph, &one_slot()));
    let _ = add("first")??;
    let second = add("second")??;
    assert!(matches!(add("third")?, Err(Error::OutOfMemory { .. })));
    rig.host.remove("first")?;
    let third = add("third")??;
    expect(&second, &SQUARES)?;
    expect(&third, &SQUARES)
}

fn a_partition_is_told_sizes_that_its_inputs_lack(subject: &Subject) -> Checked {
    // The interpreter makes a vector of `2 * n` threes, so the backend's only input has a size that
    // is no symbol.
    let (mut sketch, _) = Sketch::with_input([Dim::symbol("n")])?;
    let three = sketch.0.scalar(tindra_ir::DType::F32, 3.0)?;
    let shape = sketch.0.dims(&[Dim::symbol("n") * Dim::from(2)])?;
    let threes = sketch.node("threes", Op::Expand, &[three, shape])?;
    let y = sketch.pow("squared", threes, 2.0)?;
    let interpreter = tindra_runtime::LocalDevice::new(
        "rest",
        std::sync::Arc::new(tindra_interpreter::Interpreter::new()),
    );
    let mut builder = two_threads();
    for device in subject.rigged(1) {
        builder = builder.device(device.with_backend_name("A"));
    }
    let host = builder.device(interpreter).build()?;
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), 3)?;
    let network = host.add(
        "main",
        sketch.finish(y)?,
        &LoadOptions::new()
            .with_sizes(sizes)
            .with_allowed("A", ["Pow", "Identity"]),
    )?;
    let mut context = context(&X);
    network.run(&mut context, &RunOptions::new())?;
    assert_y(&context, &[9.0; 6]);
    Ok(())
}
