use proptest::prelude::{any, prop_assert, prop_assert_eq, proptest};
use tindra_scheduler::check::{self, Violation};
use tindra_scheduler::{DataId, Dataflow, Error, Layout, Offsets, Strategy};

use crate::random::{config, dataflow, recipes};

fn as_added(flow: &Dataflow) -> Layout {
    flow.layout(&flow.steps().collect::<Vec<_>>()).unwrap()
}

fn bound(flow: &Dataflow, layout: &Layout) -> Offsets {
    let mut offsets = Offsets::new();
    layout
        .bind(|data| flow.nominal_bytes(data), &mut offsets)
        .unwrap();
    check::plan(flow, layout, &offsets, |data| flow.nominal_bytes(data)).unwrap();
    offsets
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn every_binding_is_sound_and_repeatable(
        recipes in recipes(0..=90),
        concurrent: bool,
        seed in any::<u16>(),
    ) {
        let flow = dataflow(&recipes);
        let order = flow.order(Strategy::Topological)?;
        let layout = if concurrent {
            flow.concurrent_layout(&order)?
        } else {
            flow.layout(&order)?
        };
        let (mut used, mut fresh) = (bound(&flow, &layout), Offsets::new());
        let bytes = |data: DataId| (data.index() + 1) * usize::from(seed) % 7 * 100;
        layout.bind(bytes, &mut used)?;
        layout.bind(bytes, &mut fresh)?;
        prop_assert!(check::plan(&flow, &layout, &used, bytes)? <= used.peak_live_bytes());
        let buffers = |offsets: &Offsets| layout.buffers(offsets).collect::<Vec<_>>();
        prop_assert_eq!(buffers(&used), buffers(&fresh));
    }
}

#[test]
fn in_place_waits_for_readers_of_views() {
    for late_reader in [false, true] {
        let mut flow = Dataflow::new();
        let (x, y) = (flow.data(64), flow.data(64));
        let view = flow.view(x);
        flow.step([], [x]);
        flow.step([view], []);
        flow.step([x], [y]);
        if late_reader {
            flow.step([view], []);
        }
        flow.allow_in_place(y, x);
        assert_eq!(
            as_added(&flow).overwritten_by(y),
            (!late_reader).then_some(x)
        );
    }
}

#[test]
fn in_place_is_refused_where_it_would_harm() {
    let grants = |operands: fn(&mut Dataflow, DataId) -> Vec<DataId>| {
        let mut flow = Dataflow::new();
        let (x, y) = (flow.data(64), flow.data(64));
        flow.step([], [x]);
        let operands = operands(&mut flow, x);
        flow.allow_in_place(y, operands[0]);
        flow.step(operands, [y]);
        as_added(&flow).overwritten_by(y).is_some()
    };
    assert!(grants(|flow, x| vec![flow.view(x)]));
    assert!(!grants(|flow, x| vec![flow.slice(x)]));
    assert!(!grants(|flow, x| vec![x, flow.view(x)]));
    assert!(!grants(|_, x| vec![x, x]));
    assert!(!grants(|flow, _| vec![flow.external()]));
    assert!(!grants(|flow, x| {
        flow.keep(x);
        vec![x]
    }));
}

#[test]
fn parts_share_their_whole_and_its_reader_waits_for_all() {
    let mut flow = Dataflow::new();
    let whole = flow.data(256);
    let (left, right) = (flow.part(whole), flow.part(whole));
    let reader = flow.step([whole], []);
    let second = flow.step([left], [right]);
    let first = flow.step([], [left]);
    let scratch = flow.scratch(second, 64);
    let order = flow.order(Strategy::MemoryAware).unwrap();
    assert_eq!(order, [first, second, reader]);
    let offsets = bound(&flow, &flow.layout(&order).unwrap());
    assert_eq!(
        [left, right, scratch].map(|data| offsets.offset(data)),
        [Some(0), Some(0), Some(256)]
    );
}

#[test]
fn overlapping_branches_share_nothing_but_successive_blocks_do() {
    let mut flow = Dataflow::new();
    let mut stem = flow.external();
    for _ in 0..50 {
        let ends = [(); 2].map(|()| {
            let (wide, narrow) = (flow.data(6400), flow.data(64));
            flow.step([stem], [wide]);
            flow.step([wide], [narrow]);
            narrow
        });
        stem = flow.data(64);
        flow.step(ends, [stem]);
    }
    let order = flow.order(Strategy::Topological).unwrap();
    assert_eq!(
        bound(&flow, &flow.layout(&order).unwrap()).peak_live_bytes(),
        6400 + 128
    );
    assert_eq!(
        bound(&flow, &flow.concurrent_layout(&order).unwrap()).peak_live_bytes(),
        2 * 6400 + 192
    );
}

#[test]
fn the_checker_catches_a_plan_for_other_sizes_or_readers() {
    let mut flow = Dataflow::new();
    let (x, y) = (flow.data(64), flow.data(64));
    flow.step([], [x]);
    flow.step([x], [y]);
    let layout = as_added(&flow);
    let offsets = bound(&flow, &layout);
    assert_eq!(
        check::plan(&flow, &layout, &offsets, |data| if data == x {
            65
        } else {
            64
        }),
        Err(Violation::Overlap(0, 1))
    );
    assert_eq!(
        check::plan(&flow, &layout, &offsets, |_| 129),
        Err(Violation::OutOfArena(0))
    );

    flow.allow_in_place(y, x);
    let layout = as_added(&flow);
    let offsets = bound(&flow, &layout);
    flow.keep(x);
    assert_eq!(
        check::plan(&flow, &layout, &offsets, |_| 64),
        Err(Violation::BadInPlace(y))
    );
}

#[test]
fn sizes_beyond_the_address_space_are_an_error() {
    let mut flow = Dataflow::new();
    let results = [flow.data(1), flow.data(1)];
    flow.step([], results);
    for bytes in [usize::MAX, usize::MAX / 2] {
        assert_eq!(
            as_added(&flow).bind(|_| bytes, &mut Offsets::new()),
            Err(Error::TooLarge)
        );
    }
}

#[test]
fn a_warm_binding_allocates_nothing() {
    // With every result kept, the longer computation has too many buffers alive at once for the
    // greedy passes.
    for (steps, keeps_all) in [(200, false), (1500, true)] {
        let mut flow = Dataflow::new();
        let mut results = vec![flow.external()];
        for step in 0..steps {
            let result = flow.data(64);
            flow.step(
                [results[step], results[step.saturating_sub(step % 9)]],
                [result],
            );
            results.push(result);
            if keeps_all {
                flow.keep(result);
            }
        }
        let layout = as_added(&flow);
        let mut offsets = bound(&flow, &layout);
        let counts = allocation_counter::measure(|| {
            for length in 1..20 {
                layout
                    .bind(|data| data.index() * length % 11 * 100, &mut offsets)
                    .unwrap();
            }
        });
        assert_eq!(counts.count_total, 0);
    }
}
