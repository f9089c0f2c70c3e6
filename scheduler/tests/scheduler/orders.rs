use std::collections::BTreeMap;

use proptest::prelude::{prop, prop_assert, prop_assert_eq, proptest};
use tindra_scheduler::check::{self, Violation};
use tindra_scheduler::{Dataflow, Error, Offsets, StepId, Strategy};

use crate::random::{config, dataflow, recipes};

/// The peak by the checker's count.
fn checked_peak(flow: &Dataflow, order: &[StepId]) -> usize {
    let (layout, mut offsets) = (flow.layout(order).unwrap(), Offsets::new());
    layout
        .bind(|data| flow.nominal_bytes(data), &mut offsets)
        .unwrap();
    check::plan(flow, &layout, &offsets, |data| flow.nominal_bytes(data)).unwrap()
}

/// The least peak of any order, by trying every set of finished nodes. Node i reads the set
/// `operands[i]`.
fn optimum(operands: &[u32], sizes: &[usize]) -> usize {
    let nodes = || 0..sizes.len();
    let mut best = BTreeMap::from([(0u32, 0)]);
    for _ in nodes() {
        let mut next = BTreeMap::new();
        for (done, peak) in best {
            let needed = nodes()
                .filter(|node| done >> node & 1 == 0)
                .fold(0, |set, node| set | operands[node]);
            let live: usize = nodes()
                .filter(|node| (done & needed) >> node & 1 == 1)
                .map(|node| sizes[node])
                .sum();
            for node in nodes().filter(|&node| done >> node & 1 == 0 && operands[node] & !done == 0)
            {
                let entry = next.entry(done | 1 << node).or_insert(usize::MAX);
                *entry = peak.max(live + sizes[node]).min(*entry);
            }
        }
        best = next;
    }
    best.into_values().sum()
}

fn least_peak_of_permutations(flow: &Dataflow, order: &mut [StepId], fixed: usize) -> usize {
    if fixed == order.len() {
        return check::order(flow, order).map_or(usize::MAX, |()| checked_peak(flow, order));
    }
    let with_next = |index| {
        order.swap(fixed, index);
        let peak = least_peak_of_permutations(flow, order, fixed + 1);
        order.swap(fixed, index);
        peak
    };
    (fixed..flow.steps().len()).map(with_next).min().unwrap()
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn up_to_twelve_steps_get_the_optimum(
        nodes in prop::collection::vec((0..4096u32, 0..4096u32, 1..1000usize), 1..=12),
    ) {
        let operands: Vec<u32> = nodes
            .iter()
            .enumerate()
            .map(|(node, (a, b, _))| a & b & ((1 << node) - 1))
            .collect();
        let sizes: Vec<usize> = nodes.iter().map(|node| node.2).collect();
        let mut flow = Dataflow::new();
        let results: Vec<_> = sizes.iter().map(|&size| flow.data(size)).collect();
        for (set, &result) in operands.iter().zip(&results) {
            let reads = results.iter().copied().filter(|data| set >> data.index() & 1 == 1);
            flow.step(reads, [result]);
        }
        let order = flow.order(Strategy::MemoryAware)?;
        prop_assert_eq!(checked_peak(&flow, &order), optimum(&operands, &sizes));
    }

    #[test]
    fn sharing_is_part_of_the_optimum(recipes in recipes(1..=5)) {
        let flow = dataflow(&recipes);
        let mut order = flow.order(Strategy::MemoryAware)?;
        let peak = checked_peak(&flow, &order);
        prop_assert_eq!(peak, least_peak_of_permutations(&flow, &mut order, 0));
    }

    #[test]
    fn memory_aware_is_never_worse(recipes in recipes(0..=30)) {
        let flow = dataflow(&recipes);
        let plain = flow.order(Strategy::Topological)?;
        let aware = flow.order(Strategy::MemoryAware)?;
        prop_assert!(checked_peak(&flow, &aware) <= checked_peak(&flow, &plain));
        prop_assert_eq!(flow.peak_bytes(&aware)?, checked_peak(&flow, &aware));
    }
}

#[test]
fn mistakes_are_errors() {
    let mut flow = Dataflow::new();
    let (a, b) = (flow.data(1), flow.data(1));
    let first = flow.step([a], [b]);
    assert_eq!(
        flow.order(Strategy::Topological),
        Err(Error::NeverWritten(a))
    );
    flow.step([b], [a]);
    assert_eq!(flow.order(Strategy::MemoryAware), Err(Error::Cycle(first)));

    let mut other = Dataflow::new();
    other.step([b], []);
    assert_eq!(other.order(Strategy::Topological), Err(Error::ForeignId));
}

#[test]
fn bad_orders_are_refused_by_layout_and_checker() {
    let mut flow = Dataflow::new();
    let data = flow.data(1);
    let (writer, reader) = (flow.step([], [data]), flow.step([data], []));
    for (order, violation) in [
        (vec![reader, writer], Violation::TooEarly(reader)),
        (vec![writer], Violation::NotListedOnce(reader)),
        (
            vec![writer, reader, reader],
            Violation::NotListedOnce(reader),
        ),
    ] {
        assert_eq!(flow.layout(&order).unwrap_err(), Error::BadOrder(reader));
        assert_eq!(check::order(&flow, &order), Err(violation));
    }
}
