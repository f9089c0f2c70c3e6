use proptest::prelude::{prop, prop_assert, prop_assert_eq, proptest};
use tindra_scheduler::{Buffer, Error, Packer, check};

use crate::random::config;

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn packings_are_sound(
        shapes in prop::collection::vec((0..30u64, 0..10u64, 0..500usize), 0..40),
    ) {
        let buffers: Vec<_> = shapes
            .iter()
            .map(|&(start, length, bytes)| Buffer::new(start..start + length, bytes))
            .collect();
        let packing = Packer::new().with_alignment(1).pack(&buffers)?;
        let peak = check::packing(&buffers, packing.offsets(), packing.arena_bytes())?;
        prop_assert_eq!(peak, packing.peak_live_bytes());
        prop_assert!(Packer::new().pack(&buffers)?.offsets().iter().all(|offset| offset % 64 == 0));
    }

    #[test]
    fn the_search_finds_the_optimum(
        shapes in prop::collection::vec((0..6u64, 1..4u64, 1..9usize), 1..7),
    ) {
        let buffers: Vec<_> = shapes
            .iter()
            .map(|&(start, length, bytes)| Buffer::new(start..start + length, bytes))
            .collect();
        let packing = Packer::new().with_alignment(1).with_effort(5).pack(&buffers)?;
        check::packing(&buffers, packing.offsets(), packing.arena_bytes())?;
        prop_assert_eq!(packing.arena_bytes(), least_height(&buffers, [0; 10]));
    }
}

/// Drops the buffers onto `skyline` in every order.
fn least_height(buffers: &[Buffer], skyline: [usize; 10]) -> usize {
    let dropping = |index| {
        let (mut rest, mut skyline) = (buffers.to_vec(), skyline);
        let buffer = rest.swap_remove(index);
        let under = &mut skyline[buffer.lifetime().start as usize..buffer.lifetime().end as usize];
        under.fill(under.iter().max().unwrap() + buffer.bytes());
        least_height(&rest, skyline)
    };
    (0..buffers.len())
        .map(dropping)
        .min()
        .unwrap_or(skyline.into_iter().max().unwrap())
}

/// Buffers that tile 40 units of time by 256 bytes exactly, laid from the bottom up.
fn tiling(mut seed: usize) -> Vec<Buffer> {
    let mut below = |bound: usize| {
        seed = (seed * 75 + 74) % 65_537;
        seed % bound
    };
    let (mut skyline, mut buffers) = ([0; 40], Vec::new());
    while let Some(start) = (0..40)
        .filter(|&time| skyline[time] < 256)
        .min_by_key(|&time| skyline[time])
    {
        let floor = skyline[start];
        let length = skyline[start..]
            .iter()
            .take_while(|&&height| height == floor)
            .count()
            .min(2 + below(12));
        let bytes = (8 * (1 + below(12))).min(256 - floor);
        skyline[start..start + length].fill(floor + bytes);
        buffers.push(Buffer::new(start as u64..(start + length) as u64, bytes));
    }
    buffers
}

#[test]
fn the_search_rebuilds_tilings_that_defeat_the_heuristics() {
    let mut defeats = 0;
    for buffers in (0..10).map(tiling) {
        defeats += usize::from(
            Packer::new()
                .with_alignment(1)
                .pack(&buffers)
                .unwrap()
                .arena_bytes()
                > 256,
        );
        let search = || {
            Packer::new()
                .with_alignment(1)
                .with_effort(100)
                .pack(&buffers)
                .unwrap()
        };
        assert_eq!(check::packing(&buffers, search().offsets(), 256), Ok(256));
        assert_eq!(search(), search());
    }
    assert!(defeats > 0);
}

#[test]
fn thousands_alive_at_once_are_packed_soundly() {
    let buffer = |index: u64| {
        Buffer::new(
            index..index + 1 + index * 7919 % 4000,
            (index * 104_729 % 5000) as usize,
        )
    };
    let buffers: Vec<_> = (0..20_000).map(buffer).collect();
    let packing = Packer::new().pack(&buffers).unwrap();
    let peak = check::packing(&buffers, packing.offsets(), packing.arena_bytes()).unwrap();
    assert!(
        packing.arena_bytes() < peak * 5 / 4,
        "{} for a peak of {peak}",
        packing.arena_bytes()
    );
}

#[test]
fn bad_input_is_an_error() {
    let backward = std::ops::Range { start: 2, end: 1 };
    assert_eq!(
        Packer::new().pack(&[Buffer::new(backward, 1)]),
        Err(Error::BackwardLifetime(0))
    );
    assert_eq!(
        Packer::new().with_alignment(0).pack(&[]),
        Err(Error::BadAlignment(0))
    );
    assert_eq!(
        Packer::new().pack(&[Buffer::new(0..1, usize::MAX)]),
        Err(Error::TooLarge)
    );
}
