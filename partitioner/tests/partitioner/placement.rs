use proptest::prelude::*;
use tindra_partitioner::Error;
use tindra_partitioner::place::{CostModel, Placer, Workload};

use crate::fixtures::seeded;

/// Two accelerators of limited memory, and a slow processor that pays for no transfers.
#[derive(Debug)]
struct Case {
    /// Time, transfer cost and size. A node of size 0 runs only on the processor.
    nodes: Vec<(u8, u8, u8)>,
    edges: Vec<(usize, usize)>,
}

impl CostModel for Case {
    fn devices(&self) -> usize {
        3
    }

    fn time(&self, node: usize, device: usize) -> Option<f64> {
        let (time, _, size) = self.nodes[node];
        if device == 2 {
            Some(4.0 * f64::from(time))
        } else {
            (size > 0).then_some(time.into())
        }
    }

    fn transfer(&self, producer: usize, device: usize) -> f64 {
        if device == 2 {
            0.0
        } else {
            self.nodes[producer].1.into()
        }
    }

    fn size(&self, node: usize) -> f64 {
        self.nodes[node].2.into()
    }

    fn capacity(&self, device: usize) -> f64 {
        if device == 2 { f64::INFINITY } else { 20.0 }
    }
}

impl Case {
    /// The first and last nodes are tied.
    fn workload(&self) -> Workload {
        let mut workload = Workload::new(self.nodes.len());
        self.edges
            .iter()
            .for_each(|&(from, to)| workload.connect(from, to).unwrap());
        workload.tie(0, self.nodes.len() - 1).unwrap();
        workload
    }

    /// The busiest load by its definition, or `None` if the placement is not allowed.
    fn busiest(&self, devices: &[usize]) -> Option<f64> {
        let load = |device: usize| {
            let own = || (0..devices.len()).filter(|&node| devices[node] == device);
            let crosses = |node: &usize| {
                self.edges.iter().any(|&(from, to)| {
                    from == *node && (devices[from] == device) != (devices[to] == device)
                })
            };
            let transfers: f64 = (0..devices.len())
                .filter(crosses)
                .map(|node| self.transfer(node, device))
                .sum();
            (own().map(|node| self.size(node)).sum::<f64>() <= self.capacity(device))
                .then_some(())?;
            Some(
                transfers
                    + own()
                        .map(|node| self.time(node, device))
                        .sum::<Option<f64>>()?,
            )
        };
        (devices.first() == devices.last()).then_some(load(0)?.max(load(1)?).max(load(2)?))
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn small_workloads_are_placed_almost_optimally(
        nodes in prop::collection::vec((0..30u8, 0..5u8, 0..10u8), 2..8),
        pairs in prop::collection::vec((0..8usize, 0..8usize), 0..20),
    ) {
        let count = nodes.len();
        let edges = pairs.into_iter().filter(|&(from, to)| from < to && to < count).collect();
        let case = Case { nodes, edges };
        let placement = Placer::new().place(&case.workload(), &case)?;
        let busiest = placement.loads().iter().copied().fold(0.0, f64::max);
        prop_assert_eq!(case.busiest(placement.devices()), Some(busiest));

        let decode = |code: usize| {
            (0..count).map(|node| code / 3usize.pow(node as u32) % 3).collect::<Vec<_>>()
        };
        let optimum = (0..3usize.pow(count as u32))
            .filter_map(|code| case.busiest(&decode(code)))
            .fold(f64::MAX, f64::min);
        prop_assert!(busiest <= 1.05 * optimum, "{busiest} against {optimum}");
    }
}

struct Uniform {
    time: f64,
    capacity: f64,
}

impl CostModel for Uniform {
    fn devices(&self) -> usize {
        4
    }

    fn time(&self, _: usize, _: usize) -> Option<f64> {
        Some(self.time)
    }

    fn size(&self, _: usize) -> f64 {
        1.0
    }

    fn capacity(&self, _: usize) -> f64 {
        self.capacity
    }
}

#[test]
fn a_chain_too_long_for_every_cut_to_be_tried_is_still_even() {
    let mut chain = Workload::new(3000);
    (1..3000).for_each(|node| chain.connect(node - 1, node).unwrap());
    let placement = Placer::new()
        .with_effort(0)
        .place(
            &chain,
            &Uniform {
                time: 1.0,
                capacity: 3000.0,
            },
        )
        .unwrap();
    assert!(
        placement.loads().iter().all(|&load| load < 760.0),
        "{:?}",
        placement.loads()
    );
}

#[test]
fn bad_workloads_are_errors() {
    let place = |workload: &Workload, time, capacity| {
        Placer::new().place(workload, &Uniform { time, capacity })
    };
    let mut workload = Workload::new(5);
    assert!(
        place(&Workload::new(0), 1.0, 1.0)
            .unwrap()
            .devices()
            .is_empty()
    );
    assert_eq!(place(&workload, 1.0, 1.0), Err(Error::Unplaceable(4)));
    assert!(matches!(
        place(&workload, f64::NAN, 9.0),
        Err(Error::Settings(_))
    ));
    assert!(workload.connect(0, 5).is_err());
    workload.connect(1, 1).unwrap();
    assert!(
        place(&workload, 1.0, 9.0)
            .unwrap_err()
            .to_string()
            .contains("cycle through node 1")
    );
}
