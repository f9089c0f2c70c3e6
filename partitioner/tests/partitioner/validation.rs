use tindra_partitioner::{BackendSpec, DeviceSpec, Error, Footprint, Outline, validate};

fn devices(backend: BackendSpec, memory: &[usize]) -> Vec<DeviceSpec> {
    memory
        .iter()
        .map(|&bytes| DeviceSpec::new(&format!("d{bytes}"), &backend).with_memory(bytes))
        .collect()
}

fn cpus(memory: &[usize]) -> Vec<DeviceSpec> {
    devices(BackendSpec::new("cpu"), memory)
}

fn on(logical: usize, bytes: usize) -> Outline {
    Outline::new("p", "cpu")
        .with_logical_devices([logical])
        .with_footprint(Footprint::new(bytes, 0))
}

/// Partitions a, b, …, each with its producers. Only `a` is an entry.
fn shape(producers: &[&[usize]]) -> Result<(), Error> {
    let outline = |(producers, name): (&&[usize], char)| {
        Outline::new(&name.to_string(), "cpu")
            .with_producers(producers.to_vec())
            .with_entry(name == 'a')
    };
    validate::shape(&producers.iter().zip('a'..).map(outline).collect::<Vec<_>>())
}

fn cycle(members: &[&str]) -> Result<(), Error> {
    Err(Error::Cycle(
        members.iter().map(|&name| name.into()).collect(),
    ))
}

#[test]
fn logical_devices_may_not_outnumber_physical_ones() {
    let count = |ids: [usize; 3]| validate::count(&ids.map(|id| on(id, 0)), &cpus(&[1, 2]));
    assert_eq!(count([0, 1, 1]), Ok(()));
    assert!(matches!(
        count([0, 1, 2]),
        Err(Error::Count { backend, needed: 3, limit: 2, .. })
            if backend == "cpu"
    ));
}

#[test]
fn backends_must_be_known_and_not_share_a_logical_device() {
    let outlines = [on(0, 0), Outline::new("q", "npu")];
    assert!(matches!(
        validate::count(&outlines, &cpus(&[1])),
        Err(Error::Settings(text))
            if text.contains("npu")
    ));
    let both = [cpus(&[1]), devices(BackendSpec::new("npu"), &[2])].concat();
    assert!(matches!(
        validate::count(&outlines, &both),
        Err(Error::MixedBackends { device: 0, .. })
    ));
}

#[test]
fn a_footprint_may_equal_the_limit() {
    assert_eq!(validate::memory(&[on(0, 1000)], &cpus(&[1000]), 1), Ok(()));
    let result = validate::memory(&[on(0, 1001)], &cpus(&[1000]), 1);
    assert!(matches!(
        result,
        Err(Error::OutOfMemory { what, needed: 1001, limit: 1000, .. })
            if what == "partition \"p\""
    ));
}

#[test]
fn partitions_on_one_device_add_up() {
    let result = validate::memory(&[on(0, 600), on(0, 600)], &cpus(&[1000]), 1);
    assert!(matches!(
        result,
        Err(Error::OutOfMemory {
            needed: 1200,
            limit: 1000,
            ..
        })
    ));
}

#[test]
fn memory_counts_replicas_and_distinct_devices() {
    let replicated = [on(0, 0)
        .with_footprint(Footprint::new(500, 100))
        .with_replication(3)];
    assert!(matches!(
        validate::memory(&replicated, &cpus(&[1000]), 2),
        Err(Error::OutOfMemory { needed: 1100, .. })
    ));
    let devices = cpus(&[500, 1000]);
    assert_eq!(
        validate::memory(&[on(0, 400), on(1, 900)], &devices, 1),
        Ok(())
    );
    for outlines in [
        [on(0, 600), on(1, 600)],
        [on(0, 400).with_device("d1000"), on(1, 600)],
    ] {
        assert!(matches!(
            validate::memory(&outlines, &devices, 1),
            Err(Error::OutOfMemory {
                needed: 600,
                limit: 500,
                ..
            })
        ));
    }
}

#[test]
fn peer_inputs_are_limited() {
    let reading = |inputs: usize| on(0, 0).with_producers(vec![0; inputs]);
    let limited = devices(BackendSpec::new("cpu").with_peer_inputs(256), &[1]);
    let two = [reading(3), reading(3)];
    let is_refused = |result| {
        matches!(
            result,
            Err(Error::PeerInputs {
                device: 0,
                needed: 288,
                limit: 256,
                ..
            })
        )
    };
    assert_eq!(
        validate::peer_inputs(&[reading(5)], &limited, 48, false),
        Ok(())
    );
    assert!(is_refused(validate::peer_inputs(&two, &limited, 48, false)));
    assert_eq!(validate::peer_inputs(&two, &cpus(&[1]), 48, false), Ok(()));
    assert!(is_refused(validate::peer_inputs(
        &two,
        &cpus(&[1]),
        48,
        true
    )));
}

#[test]
fn a_diamond_is_valid() {
    assert_eq!(shape(&[&[], &[0], &[0], &[1, 2]]), Ok(()));
}

#[test]
fn cycles_are_reported_with_their_members() {
    assert_eq!(shape(&[&[], &[0, 2], &[1]]), cycle(&["b", "c"]));
    assert_eq!(shape(&[&[1], &[0]]), cycle(&["a", "b"]));
    assert_eq!(shape(&[&[0]]), cycle(&["a"]));
}

#[test]
fn a_detached_cycle_and_an_empty_plan_are_errors() {
    assert_eq!(shape(&[&[], &[0], &[3], &[2]]), cycle(&["c", "d"]));
    assert_eq!(shape(&[]), Err(Error::Empty));
}

#[test]
fn an_isolated_partition_is_an_error() {
    assert_eq!(shape(&[&[], &[0], &[]]), Err(Error::Isolated("c".into())));
    assert_eq!(
        shape(&[&[], &[0, 2], &[]]),
        Err(Error::Unreachable("c".into()))
    );
    assert!(matches!(shape(&[&[], &[9]]), Err(Error::Settings(_))));
}

#[test]
fn a_long_ring_needs_no_stack() {
    let ring: Vec<_> = (0..100_000)
        .map(|index| on(0, 0).with_producers([(index + 1) % 100_000]))
        .collect();
    assert!(
        matches!(validate::shape(&ring), Err(Error::Cycle(members)) if members.len() == 100_000)
    );
}
